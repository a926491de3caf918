"""The batch types, stacking, column gathers for NumPy and CuPy, and converters."""

from chainer_ext.data.batches._batch import AnyBatch, Batch, Columns, ConvertedBatch
from chainer_ext.data.batches._convert import (
    concat_examples,
    concat_for_chainer,
    concat_rows,
    join_columns,
    unwrap_batch,
)
from chainer_ext.data.batches._devices import (
    Uploads,
    check_bounds,
    fetch_scalars,
    gather,
    get_device,
    is_gpu_array,
    is_plain,
    send,
    to_host,
)
from chainer_ext.data.batches._ragged import Column, Ragged
from chainer_ext.data.batches._stacking import Stacker
