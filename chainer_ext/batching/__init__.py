"""The batch types, stacking, column gathers for NumPy and CuPy, and converters."""

from chainer_ext.batching._batch import Batch, ConvertedBatch
from chainer_ext.batching._convert import (
    concat_examples,
    join_columns,
    stacking_padding,
    unwrap_batch,
)
from chainer_ext.batching._devices import check_bounds, gather, get_device, is_gpu_array, send
from chainer_ext.batching._ragged import Ragged
from chainer_ext.batching._stacking import Stacked, Stacker, to_batch
from chainer_ext.batching._structure import (
    Layout,
    attributes_of,
    detach,
    is_plain,
    leaves,
    map_leaves,
)

__all__ = ["concat_examples", "unwrap_batch"]
