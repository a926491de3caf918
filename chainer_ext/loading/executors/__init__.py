"""Where a task runs. Nothing here knows of epochs."""

from chainer_ext.loading.executors._executor import PATIENCE, Executor
from chainer_ext.loading.executors._threads import ThreadExecutor
from chainer_ext.loading.executors.processes import ProcessExecutor, WorkerOptions, objection
