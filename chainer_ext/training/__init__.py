"""Extensions and triggers for Chainer's Trainer."""

from chainer_ext.training._checkpoint import Checkpoint
from chainer_ext.training._epoch_counter import EpochCounter
from chainer_ext.training._evaluator import Evaluator
from chainer_ext.training._loader_report import LoaderReport
from chainer_ext.training._shuffling_enabler import ShufflingEnabler
from chainer_ext.training._triggers import AnyTrigger, ExponentialIntervalTrigger

__all__ = [
    "AnyTrigger",
    "Checkpoint",
    "EpochCounter",
    "Evaluator",
    "ExponentialIntervalTrigger",
    "LoaderReport",
    "ShufflingEnabler",
]
