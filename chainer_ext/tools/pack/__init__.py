"""Reads a corpus once into flat columns, in memory or in a folder that serves as a cache."""

from chainer_ext.tools.pack._pack import pack
