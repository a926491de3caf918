"""Fast, exactly resumable data loading for Chainer.

The names in ``__all__`` are the public interface. They are loaded, and with them NumPy and
Chainer, only on first use.
"""

from chainer_ext.compat import _hook

_hook.install()

_NAMES = {
    "batching": "concat_examples unwrap_batch",
    "bootstrap": "BootstrapDataset",
    "checkpoint": "Checkpoint",
    "core": "current_rng",
    "epochs": "BatchedDataset EpochDataset",
    "iterators": """MultiprocessIterator MultithreadIterator SerialIterator make_iterators
        ToggleableShufflingMultiprocessIterator ToggleableShufflingMultithreadIterator
        ToggleableShufflingSerialIterator""",
    "ordering": """BlockShuffleOrderSampler BucketOrderSampler BufferShuffleOrderSampler
        LengthBatchSampler WeightedOrderSampler""",
    "packed": "PackedDataset pack",
    "tools": "describe predict tune",
    "training": """AnyTrigger EpochCounter Evaluator ExponentialIntervalTrigger LoaderReport
        ShufflingEnabler""",
}
_FOLDERS = {name: folder for folder in _NAMES for name in _NAMES[folder].split()}
__all__ = sorted(_FOLDERS)

TYPE_CHECKING = False  # Importing `typing` would cost more than the whole hook.
if TYPE_CHECKING:
    from chainer_ext.batching import concat_examples, unwrap_batch
    from chainer_ext.bootstrap import BootstrapDataset
    from chainer_ext.checkpoint import Checkpoint
    from chainer_ext.core import current_rng
    from chainer_ext.epochs import BatchedDataset, EpochDataset
    from chainer_ext.iterators import *  # noqa: F403
    from chainer_ext.ordering import *  # noqa: F403
    from chainer_ext.packed import PackedDataset, pack
    from chainer_ext.tools import describe, predict, tune
    from chainer_ext.training import *  # noqa: F403
else:

    def __getattr__(name: str) -> object:
        if name not in _FOLDERS:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        version = __import__("chainer").__version__
        if int(version.partition(".")[0]) < 6:
            raise ImportError(
                f"chainer_ext needs Chainer 6.0.0 or later, but {version} is installed: upgrade "
                "it, or uninstall it to use the 7.8.1 that comes with chainer_ext"
            )
        value = getattr(__import__(f"{__name__}.{_FOLDERS[name]}", fromlist=[name]), name)
        globals()[name] = value
        return value

    def __dir__() -> "list[str]":
        return sorted({*globals(), *__all__})
