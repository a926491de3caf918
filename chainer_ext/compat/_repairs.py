"""Every repair of Chainer 7.8.1: a module, a piece of its source, and what stands in its place.

A replacement keeps the number of lines, so tracebacks stay true, and may use ``_shims``. A piece
that is not found, as in a Chainer that its user has patched, is left alone.
"""

from __future__ import annotations

import numpy

_NUMPY = numpy.lib.NumpyVersion(numpy.__version__)

REPAIRS: dict[str, list[tuple[str, str]]] = {}


def _repair(module: str, old: str, new: str, *, since: str = "1.0") -> None:
    """Registers a repair if the installed NumPy is `since` or later."""
    if (_NUMPY.major, _NUMPY.minor) >= tuple(map(int, since.split("."))):
        REPAIRS.setdefault(module, []).append((old, new))


# At import. numpy.distutils and pkg_resources are gone, or warn where they remain. They served
# advice that cannot be followed today: to avoid Accelerate, and to install CuPy 7.
_repair("chainer._environment_check", "import numpy.distutils.system_info", "")
_repair("chainer._environment_check", "import pkg_resources", "")
_repair("chainer._environment_check", "    _check_osx_numpy_backend()\n", "\n")
_repair("chainer._environment_check", "    _check_optional_dependencies()\n", "\n")
for _module in ("chainer.testing.helper", "chainer.testing.doctest_helper"):
    _repair(_module, "import pkg_resources", "pkg_resources = _shims.Requirements")
_repair("chainer.functions.array.as_strided", "np.sctypes", "_shims.SCALAR_TYPES", since="2.0")
