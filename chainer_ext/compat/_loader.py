"""Compiles a Chainer module with its repairs applied, in memory.

No file is edited and no bytecode is cached, so Chainer is as it was once the hook is off.
"""

from __future__ import annotations

from contextlib import suppress
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import CodeType, ModuleType

from . import _shims
from ._repairs import REPAIRS


class RepairingLoader(SourceFileLoader):
    def get_code(self, fullname: str) -> CodeType:
        source = self.get_source(fullname) or ""
        for old, new in REPAIRS[fullname]:
            source = source.replace(old, new)
        return compile(source, self.path, "exec", dont_inherit=True)

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["_shims"] = _shims
        with suppress(_shims.ModuleComplete):
            super().exec_module(module)


def repairing(spec: ModuleSpec) -> ModuleSpec:
    if isinstance(spec.loader, SourceFileLoader):
        spec.loader = RepairingLoader(spec.name, spec.loader.path)
    return spec
