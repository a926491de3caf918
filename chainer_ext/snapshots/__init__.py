"""Each stored format, key by key. docs/formats.md describes them."""

from chainer_ext.snapshots._checkpoint import (
    CheckpointData,
    CheckpointName,
    is_checkpoint,
    list_checkpoints,
    read_checkpoint,
    write_checkpoint,
)
from chainer_ext.snapshots._iterator import Snapshot, damaged, read, write
