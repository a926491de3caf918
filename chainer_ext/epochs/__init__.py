"""Datasets that know the epoch."""

from chainer_ext.epochs._batched import BatchedDataset
from chainer_ext.epochs._dataset import BOOKKEEPING, EpochDataset, Prepared, is_lasting_part
from chainer_ext.epochs._group import EpochGroup, is_indexable
