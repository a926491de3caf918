"""What Python runs at start-up. The build installs this file as ``_chainer_ext_bundle``.

It runs the hook under that name, since importing ``chainer_ext`` now would hide a package of that
name in the script's own folder.
"""

import os
import sys


def start() -> None:
    if os.environ.get("CHAINER_EXT_HOOK") == "0":
        return
    for finder in sys.meta_path:
        spec = finder.find_spec("chainer_ext", None)
        if spec is not None and spec.origin is not None:
            globals()["__path__"].append(os.path.join(os.path.dirname(spec.origin), "compat"))
            __import__(f"{__name__}._hook", fromlist=["install"]).install()
            return
