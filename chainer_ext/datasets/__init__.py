"""Epoch-counted dataset bases, and the bootstrap view."""

from chainer_ext.datasets._batched import BatchedDataset
from chainer_ext.datasets._bootstrap import BootstrapDataset
from chainer_ext.datasets._epoch import EpochDataset
from chainer_ext.datasets._group import EpochGroup, parts_of

__all__ = ["BatchedDataset", "BootstrapDataset", "EpochDataset"]
