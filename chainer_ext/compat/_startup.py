"""What Python runs at start-up. The build installs this file as ``_chainer_ext_bundle``.

It stands outside the package because importing ``chainer_ext`` always installs the hook.
"""

import os


def start() -> None:
    if os.environ.get("CHAINER_EXT_HOOK") != "0":
        import chainer_ext  # noqa: F401
