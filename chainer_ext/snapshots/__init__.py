"""Each stored format, key by key. docs/snapshots.md describes them."""

from chainer_ext.snapshots._iterator import Snapshot, damaged, read, write
