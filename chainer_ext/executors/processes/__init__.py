"""Worker processes, their supervision and shared memory."""

from chainer_ext.executors.processes._child import WorkerOptions
from chainer_ext.executors.processes._executor import ProcessExecutor
from chainer_ext.executors.processes._sharing import objection
