"""Loads the examples of a task: from a source into a sink, wherever an executor runs that."""

from chainer_ext.loading._held_objects import HeldObjects
from chainer_ext.loading._loader import Loader, LoadOptions
from chainer_ext.loading._read_ahead import ReadAhead
from chainer_ext.loading._refills import Refills, Witnesses, copy_fields
from chainer_ext.loading._sink import BadExample, Claims, ColumnSink, Failure, Result, Sink
from chainer_ext.loading._sources import Source, is_stored
from chainer_ext.loading._task import EpochKey, EpochPlan, Span, Task
