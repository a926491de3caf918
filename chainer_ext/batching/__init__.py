"""The batch types, column gathers for NumPy and CuPy, and converters."""

from chainer_ext.batching._convert import concat_examples, unwrap_batch

__all__ = ["concat_examples", "unwrap_batch"]
