"""Extensions and triggers for Chainer's Trainer."""

from chainer_ext.training._epoch_counter import EpochCounter
from chainer_ext.training._evaluator import Evaluator
from chainer_ext.training._loader_report import LoaderReport
from chainer_ext.training._protocols import Trainer, Trigger
from chainer_ext.training._shuffling_enabler import ShufflingEnabler
from chainer_ext.training._targets import iterators_of, scalar
from chainer_ext.training._timing import timed
from chainer_ext.training._triggers import AnyTrigger, ExponentialIntervalTrigger, checked_trigger
