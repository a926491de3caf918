"""Argument checks, keyed randomness, tasks, nests, and the ways into users' code and objects."""

from chainer_ext.core import _background as background
from chainer_ext.core import _checks as checks
from chainer_ext.core import _gate as gate
from chainer_ext.core import _libraries as libraries
from chainer_ext.core import _nests as nests
from chainer_ext.core import _objects as objects
from chainer_ext.core import _seeding as seeding
from chainer_ext.core._gate import Scope, call_user_code, current_rng
from chainer_ext.core._locks import new_lock
from chainer_ext.core._nests import Layout
from chainer_ext.core._progress import progress_bar
from chainer_ext.core._serializing import SavedGenerator, is_loading, optional, whole_number
from chainer_ext.core._settings import Settings
from chainer_ext.core._task import EpochKey, EpochPlan, Span, Task
from chainer_ext.core._types import (
    Array,
    Communicator,
    Converter,
    Dataset,
    Example,
    Indices,
    Serializer,
    T,
)
