"""Saves a whole run, and resumes it."""

from chainer_ext.checkpoint._extension import Checkpoint
