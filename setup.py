"""Adds the fallback Chainer and the start-up hook to the wheel. Metadata is in pyproject.toml."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from setuptools import Command, setup
from setuptools.command.build import build

CHAINER = (
    "chainer==7.8.1 --hash=sha256:179f06176f8d7a42385bc7811956db04e68213cfe30f5081491b9e2b6ff70de8"
)
BUNDLE = "_chainer_ext_bundle"


class Bundle(Command):
    """Writes the files that stand beside the package in site-packages."""

    editable_mode = False  # Set by setuptools.

    def initialize_options(self):
        pass

    def finalize_options(self):
        pass

    def run(self):
        # An editable wheel takes nothing from build_lib; its own root is install_lib.
        if self.editable_mode:
            root = Path(self.get_finalized_command("install").install_lib)
        else:
            root = Path(self.get_finalized_command("build").build_lib)
        shutil.rmtree(root / BUNDLE, ignore_errors=True)

        with tempfile.TemporaryDirectory() as folder:
            requirements = Path(folder, "requirements.txt")
            requirements.write_text(CHAINER)
            pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-build-isolation"]
            pip += [
                "--no-cache-dir",
                "--no-compile",
                "--no-user",
                "--target",
                str(root / BUNDLE / "site"),
            ]
            subprocess.run([*pip, "--requirement", str(requirements)], check=True)

        # pip sees this Chainer. The files are ours, so installing another must not remove them.
        next((root / BUNDLE / "site").glob("chainer-*.dist-info")).joinpath("RECORD").write_text("")
        shutil.copyfile("chainer_ext/compat/_startup.py", root / BUNDLE / "__init__.py")
        (root / "chainer_ext.pth").write_text(f"import {BUNDLE}; {BUNDLE}.start()\n")
        (root / "chainer_ext.start").write_text(f"{BUNDLE}:start\n")  # Python 3.15, PEP 829


class Build(build):
    sub_commands = [*build.sub_commands, ("bundle", None)]  # noqa: RUF012


setup(cmdclass={"build": Build, "bundle": Bundle})
