"""Where a task runs. Nothing here knows of epochs."""

from chainer_ext.executors._prefetcher import InlineExecutor, Prefetcher
from chainer_ext.executors._protocols import Executor, Job
from chainer_ext.executors.processes import ProcessExecutor, WorkerOptions
