"""The import hook: supplies Chainer when none is installed, and routes modules to their repairs.

Every Python process of the environment runs this, so it imports next to nothing until somebody
asks for Chainer.
"""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from importlib.machinery import ModuleSpec

_PACKAGES = ("chainer", "chainermn", "chainerx", "onnx_chainer")


class ChainerFinder:
    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: object = None
    ) -> ModuleSpec | None:
        if name.partition(".")[0] not in _PACKAGES:
            return None
        if name in _PACKAGES:
            # The four come from one release: the user's own Chainer is never mixed with ours.
            installed = self._ask_others(name, None) or self._ask_others("chainer", None)
            return None if installed else _find_bundled(name)

        from chainer_ext.compat import _loader

        spec = self._ask_others(name, path) if _loader.has_repairs(name) else None
        return spec and _loader.repairing(spec)

    def _ask_others(self, name: str, path: Sequence[str] | None) -> ModuleSpec | None:
        for finder in sys.meta_path:
            if finder is not self and hasattr(finder, "find_spec"):
                spec = finder.find_spec(name, path)
                # A mere folder called "chainer" is found too, but has no origin.
                if spec is not None and spec.origin is not None:
                    return spec
        return None


def _find_bundled(name: str) -> ModuleSpec | None:
    from importlib.machinery import PathFinder

    bundle = PathFinder.find_spec("_chainer_ext_bundle")
    if bundle is None or bundle.origin is None:
        return None
    return PathFinder.find_spec(name, [os.path.join(os.path.dirname(bundle.origin), "site")])


def install() -> None:
    if not any(isinstance(finder, ChainerFinder) for finder in sys.meta_path):
        sys.meta_path.insert(0, ChainerFinder())
