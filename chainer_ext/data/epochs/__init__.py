"""Datasets that know the epoch."""

from chainer_ext.data.epochs._batched import BatchedDataset
from chainer_ext.data.epochs._dataset import (
    BOOKKEEPING,
    OWN_ATTRIBUTES,
    EpochDataset,
    Prepared,
    is_lasting_part,
)
from chainer_ext.data.epochs._group import EpochGroup, is_indexable
