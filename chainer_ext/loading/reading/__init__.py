"""Reads a dataset without training on it, and tells one dataset from another."""

from chainer_ext.loading.reading._fingerprint import Fingerprint, difference, fingerprint
from chainer_ext.loading.reading._reader import Reader, Reading, sample, workers_for
from chainer_ext.loading.reading._summaries import Summary, summaries_differ, summarize
