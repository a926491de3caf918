"""Saves a run, and resumes it exactly.

`_extension` serves a Trainer, and `_loop` a loop of the user's own. Each lists what the run
consists of, as an `Inventory`, and drives a `Keeper`.
"""

from chainer_ext.training.checkpoint._extension import Checkpoint
from chainer_ext.training.checkpoint._listing import checkpoints
from chainer_ext.training.checkpoint._loop import LoopCheckpoint
from chainer_ext.training.checkpoint._weights import load_weights
