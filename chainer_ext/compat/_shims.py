"""What repaired Chainer modules call in place of things that have gone or changed."""

from __future__ import annotations

import numpy

SCALAR_TYPES = {
    "int": [numpy.int8, numpy.int16, numpy.int32, numpy.int64],
    "float": [numpy.float16, numpy.float32, numpy.float64, numpy.longdouble],
}


class Requirements:
    """The corner of ``pkg_resources`` that ``chainer.testing`` uses."""

    class ResolutionError(Exception):
        pass

    class WorkingSet:
        def require(self, *requirements: str) -> None:
            from importlib import metadata

            from packaging.requirements import Requirement

            for wanted in map(Requirement, requirements):
                try:
                    version = metadata.version(wanted.name)
                except metadata.PackageNotFoundError:
                    raise Requirements.ResolutionError(wanted) from None
                if not wanted.specifier.contains(version, prereleases=True):
                    raise Requirements.ResolutionError(wanted)
