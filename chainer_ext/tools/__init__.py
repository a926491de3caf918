"""Tools for looking at data, choosing an iterator and predicting. They use the public classes."""

from chainer_ext.tools._describe import describe
from chainer_ext.tools._predict import predict
from chainer_ext.tools._tune import tune
