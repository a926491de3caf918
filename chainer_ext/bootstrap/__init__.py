"""The bootstrap view."""

from chainer_ext.bootstrap._dataset import BootstrapDataset
