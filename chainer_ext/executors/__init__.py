"""Where a task runs. Nothing here knows of epochs."""

from chainer_ext.executors._executor import PATIENCE, Executor
from chainer_ext.executors._threads import ThreadExecutor
from chainer_ext.executors.processes import ProcessExecutor, WorkerOptions, objection
