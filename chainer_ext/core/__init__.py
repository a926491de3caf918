"""Argument checks, keyed randomness, tasks, and the gate to user code."""

from chainer_ext.core import _background as background
from chainer_ext.core import _checks as checks
from chainer_ext.core import _libraries as libraries
from chainer_ext.core import _seeding as seeding
from chainer_ext.core import _settings as settings
from chainer_ext.core._gate import Scope, call_user_code, current_epoch, current_rank, current_rng
from chainer_ext.core._labels import Labels
from chainer_ext.core._locks import new_lock
from chainer_ext.core._memory import MemoryFile
from chainer_ext.core._serializing import flush_folder, is_loading, optional, whole_number
from chainer_ext.core._task import (
    BadExample,
    EpochKey,
    Failure,
    ResultWriter,
    Salvaged,
    Span,
    Task,
    add_note,
    describe,
)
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
