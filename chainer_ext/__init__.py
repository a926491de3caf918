"""Fast, exactly resumable data loading for Chainer.

The names in ``__all__`` are the public interface. They are loaded, and with them NumPy and
Chainer, only on first use.
"""

from chainer_ext.compat import _hook

_hook.install()

_FOLDERS = {
    "AnyTrigger": "training",
    "BatchedDataset": "datasets",
    "BootstrapDataset": "datasets",
    "BucketOrderSampler": "iterators",
    "BufferShuffleOrderSampler": "iterators",
    "Checkpoint": "training",
    "EpochCounter": "training",
    "EpochDataset": "datasets",
    "Evaluator": "training",
    "ExponentialIntervalTrigger": "training",
    "LengthBatchSampler": "iterators",
    "LoaderReport": "training",
    "MultiprocessIterator": "iterators",
    "MultithreadIterator": "iterators",
    "PackedDataset": "datasets",
    "SerialIterator": "iterators",
    "ShufflingEnabler": "training",
    "ToggleableShufflingMultiprocessIterator": "iterators",
    "ToggleableShufflingMultithreadIterator": "iterators",
    "ToggleableShufflingSerialIterator": "iterators",
    "WeightedOrderSampler": "iterators",
    "concat_examples": "batching",
    "current_rng": "core",
    "make_iterators": "iterators",
    "pack": "iterators",
    "unwrap_batch": "batching",
}
__all__ = list(_FOLDERS)

TYPE_CHECKING = False  # Importing `typing` would cost more than the whole hook.
if TYPE_CHECKING:
    from chainer_ext.batching import *  # noqa: F403
    from chainer_ext.core import current_rng as current_rng
    from chainer_ext.datasets import *  # noqa: F403
    from chainer_ext.iterators import *  # noqa: F403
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
