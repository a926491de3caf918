"""Installs the project as users do, into fresh environments outside the checkout."""

import os
import re
import shutil
import sys
import venv
import zipfile

import pytest
from support import ROOT, run, write_script

pytestmark = [pytest.mark.install, pytest.mark.timeout(900)]

TRAIN = """\
    import chainer
    import sys
    import numpy
    import chainer_ext

    if __name__ == "__main__":
        x = numpy.random.randn(64, 2).astype("f")
        dataset = chainer.datasets.TupleDataset(x, (x[:, 0] > 0).astype("i"))
        iterator = chainer_ext.ToggleableShufflingMultiprocessIterator(
            dataset, 16, n_processes=2, start_method=sys.argv[1])
        model = chainer.links.Classifier(chainer.links.Linear(2, 2))
        updater = chainer.training.StandardUpdater(iterator, chainer.optimizers.SGD(1).setup(model))
        chainer.training.Trainer(updater, (20, "epoch")).run()
        print(model(*dataset._datasets).item() < 0.3)
"""


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    folder = tmp_path_factory.mktemp("repository")
    for name in ("setup.py", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder)
    shutil.copytree(ROOT / "chainer_ext", folder / "chainer_ext", ignore=lambda *_: ["__pycache__"])
    git = "git", "-c", "user.name=Test", "-c", "user.email=test@example.com"
    for command in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Test"]):
        run(*git, *command, cwd=folder)
    return folder


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--sdist", "--outdir", folder, repository, timeout=600)
    # A setting that some users have, and that our own call of pip must not follow.
    command = sys.executable, "-m", "pip", "wheel", "--no-deps", "-w", folder, *folder.glob("*.gz")
    run(*command, env={**os.environ, "PIP_USER": "1"}, timeout=600)
    return next(folder.glob("*.whl"))


def install(folder, *arguments, tool="pip"):
    venv.create(folder / "env", with_pip=tool == "pip", symlinks=True)
    python = folder / "env" / "bin" / "python"
    command = [python, "-m", "pip", "install"]
    if tool == "uv":
        command = [sys.executable, "-m", "uv", "pip", "install", "--python", python]
    run(*command, *arguments, timeout=600)
    return python


@pytest.mark.parametrize("how", ["wheel", "git", "editable", "uv"])
def test_a_script_that_starts_with_import_chainer_trains(how, repository, wheel, tmp_path):
    url = f"git+{repository.as_uri()}"
    arguments = {"wheel": [wheel], "editable": ["-e", repository]}.get(how, [url])
    python = install(tmp_path, *arguments, tool="uv" if how == "uv" else "pip")
    (tmp_path / "chainer").mkdir()  # A folder of that name is not an installation.
    for start_method in ("fork", "spawn"):
        done = run(python, write_script(tmp_path, TRAIN), start_method, cwd=tmp_path)
        assert (done.stdout, done.stderr) == ("True\n", "")
    program = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.S)[1]
    assert "accuracy" in run(python, write_script(tmp_path, program), cwd=tmp_path).stdout
    if how in ("wheel", "git"):
        run(python, "-m", "pip", "install", "chainer", "chainerrl", timeout=600)
        run(python, "-m", "pip", "check")


def test_the_users_own_chainer_wins_and_the_hook_can_be_off(wheel, tmp_path):
    python = install(tmp_path, wheel)

    def where(statement="", **variables):
        code = f"{statement}\nimport chainer; print(chainer.__file__)"
        return run(python, "-c", code, cwd=tmp_path, env={**os.environ, **variables}, check=False)

    assert "_chainer_ext_bundle" in where().stdout
    assert "No module named 'chainer'" in where(CHAINER_EXT_HOOK="0").stderr
    assert "_chainer_ext_bundle" in where("import chainer_ext", CHAINER_EXT_HOOK="0").stdout

    run(python, "-m", "pip", "install", "setuptools>=77,<81")
    pip = python, "-m", "pip"
    run(*pip, "install", "--no-build-isolation", "--no-deps", "--force-reinstall", "chainer==7.8.1")
    assert where().stdout.endswith("site-packages/chainer/__init__.py\n")
    assert "_chainer_ext_bundle" not in run(*pip, "show", "chainer").stdout
    assert run(python, write_script(tmp_path, TRAIN), "spawn", cwd=tmp_path).stdout == "True\n"

    run(*pip, "uninstall", "--yes", "chainer")
    assert "_chainer_ext_bundle" in where().stdout
    run(*pip, "uninstall", "--yes", "chainer_ext")
    assert not list(tmp_path.glob("env/lib/*/site-packages/*chainer*"))


def test_the_wheel_has_chainers_licence_and_our_types(wheel):
    names = zipfile.ZipFile(wheel).namelist()
    assert any("chainer-7.8.1.dist-info" in name and "LICENSE" in name for name in names)
    assert {"chainer_ext/py.typed", "chainer_ext.pth", "chainer_ext.start"} <= set(names)
