"""Examples that are read once and kept as flat columns."""

from chainer_ext.packed._pack import pack
