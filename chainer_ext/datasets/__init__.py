"""Epoch-counted dataset bases, the bootstrap view, and packed datasets."""

from chainer_ext.datasets._batched import BatchedDataset
from chainer_ext.datasets._bootstrap import BootstrapDataset
from chainer_ext.datasets._epoch import EpochDataset
from chainer_ext.datasets._folder_packer import FolderPacker
from chainer_ext.datasets._group import EpochGroup, parts_of
from chainer_ext.datasets._packed import PackedDataset
from chainer_ext.datasets._packer import Packer

__all__ = ["BatchedDataset", "BootstrapDataset", "EpochDataset", "PackedDataset"]
