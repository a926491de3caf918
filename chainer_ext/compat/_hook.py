"""The import hook: supplies Chainer when none is installed, and routes modules to their repairs.

Every Python process of the environment runs this, so it imports next to nothing until somebody
asks for Chainer. At start-up this folder has another name, hence the relative imports.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from importlib.machinery import ModuleSpec

_PACKAGES = ("chainer", "chainermn", "chainerx", "onnx_chainer")


class ChainerFinder:
    def find_spec(
        self, name: str, path: "Sequence[str] | None" = None, target: object = None
    ) -> "ModuleSpec | None":
        if name == "sitecustomize":  # Python asks for it once all .pth files have been read.
            self._offer_bundle()
        if name.partition(".")[0] not in _PACKAGES:
            return None
        if name in _PACKAGES:
            # The four come from one release: the user's own Chainer is never mixed with ours.
            self._withdraw_bundle()
            if self._ask_others("chainer", None):
                return None
            self._offer_bundle()
            return self._ask_others(name, None)

        from . import _loader

        spec = self._ask_others(name, path) if name in _loader.REPAIRS else None
        return spec and _loader.repairing(spec)

    def _bundle(self) -> "list[str]":
        module = sys.modules.get("_chainer_ext_bundle")
        spec = module.__spec__ if module else self._ask_others("_chainer_ext_bundle", None)
        return [os.path.join(os.path.dirname(spec.origin or ""), "site")] if spec else []

    def _offer_bundle(self) -> None:
        """Last on the path, where pip sees it unless the user has a Chainer of their own."""
        self._withdraw_bundle()
        sys.path += self._bundle()

    def _withdraw_bundle(self) -> None:
        bundle = self._bundle()
        sys.path[:] = [folder for folder in sys.path if folder not in bundle]

    def _ask_others(self, name: str, path: "Sequence[str] | None") -> "ModuleSpec | None":
        for finder in sys.meta_path:
            if not _is_ours(finder) and hasattr(finder, "find_spec"):
                spec = finder.find_spec(name, path)
                # A mere folder called "chainer" is found too, but has no origin.
                if spec is not None and spec.origin is not None:
                    return spec
        return None


def _is_ours(finder: object) -> bool:
    """By name, since this module may have been imported before, as another object."""
    return type(finder).__name__ == ChainerFinder.__name__


def install() -> None:
    sys.meta_path[:] = [ChainerFinder(), *(each for each in sys.meta_path if not _is_ours(each))]
