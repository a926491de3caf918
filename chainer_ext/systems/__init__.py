"""What differs between Linux, macOS and Windows. Nothing outside this folder asks which it is.

Each system's module has the same names. `_posix` and its neighbours hold what Linux and macOS
share, and the other modules are portable.
"""

import sys

if sys.platform == "win32":
    from chainer_ext.systems import _windows as system
elif sys.platform == "darwin":
    from chainer_ext.systems import _macos as system
else:
    from chainer_ext.systems import _linux as system

from chainer_ext.systems._files import locked, replace
from chainer_ext.systems._locks import call_locked, new_lock
from chainer_ext.systems._memory import MappedFile
