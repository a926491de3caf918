"""The bootstrap view."""

from chainer_ext.data.bootstrap._dataset import BootstrapDataset
