"""Worker processes, their supervision and shared memory."""

from chainer_ext.loading.executors.processes._child import WorkerOptions
from chainer_ext.loading.executors.processes._executor import ProcessExecutor
from chainer_ext.loading.executors.processes._sharing import objection
