"""The two adapters of `state`: for a Trainer, and for a loop of one's own."""

from chainer_ext.checkpoint._extension import Checkpoint
from chainer_ext.checkpoint._loop import LoopCheckpoint
