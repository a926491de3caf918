"""Reads examples that are kept as flat columns. `tools.pack` writes them, in the same `_format`."""

from chainer_ext.data.packed._dataset import PackedDataset
