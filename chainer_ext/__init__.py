"""Fast, exactly resumable data loading for Chainer.

The names in ``__all__`` are the public interface. They are loaded, and with them NumPy and
Chainer, only on first use.
"""

from chainer_ext.compat import _hook

_hook.install()

__version__ = "0.3.0"

__all__ = [
    "AnyTrigger",
    "BatchedDataset",
    "BlockShuffleOrderSampler",
    "BootstrapDataset",
    "BucketOrderSampler",
    "BufferShuffleOrderSampler",
    "Checkpoint",
    "EpochCounter",
    "EpochDataset",
    "Evaluator",
    "ExponentialIntervalTrigger",
    "LengthBatchSampler",
    "LoaderReport",
    "LoopCheckpoint",
    "MultiprocessIterator",
    "MultithreadIterator",
    "PackedDataset",
    "SerialIterator",
    "ShufflingEnabler",
    "ToggleableShufflingMultiprocessIterator",
    "ToggleableShufflingMultithreadIterator",
    "ToggleableShufflingSerialIterator",
    "WeightedOrderSampler",
    "checkpoints",
    "concat_examples",
    "current_rng",
    "describe",
    "load_weights",
    "make_iterators",
    "pack",
    "predict",
    "tune",
    "unwrap_batch",
]

_NAMES = {
    "data.batches": "concat_examples unwrap_batch",
    "data.bootstrap": "BootstrapDataset",
    "training.checkpoint": "Checkpoint LoopCheckpoint checkpoints load_weights",
    "data.epochs": "BatchedDataset EpochDataset",
    "iterators": """MultiprocessIterator MultithreadIterator SerialIterator make_iterators
        ToggleableShufflingMultiprocessIterator
        ToggleableShufflingMultithreadIterator
        ToggleableShufflingSerialIterator""",
    "iterators.ordering": """BlockShuffleOrderSampler BucketOrderSampler BufferShuffleOrderSampler
        LengthBatchSampler WeightedOrderSampler""",
    "data.packed": "PackedDataset",
    "tools.pack": "pack",
    "user_code.calling": "current_rng",
    "tools": "describe predict tune",
    "training": """AnyTrigger EpochCounter Evaluator ExponentialIntervalTrigger LoaderReport
        ShufflingEnabler""",
}
_FOLDERS = {name: folder for folder in _NAMES for name in _NAMES[folder].split()}

TYPE_CHECKING = False  # Importing `typing` would cost more than the whole hook.
if TYPE_CHECKING:
    from chainer_ext.data.batches import concat_examples, unwrap_batch
    from chainer_ext.data.bootstrap import BootstrapDataset
    from chainer_ext.data.epochs import BatchedDataset, EpochDataset
    from chainer_ext.data.packed import PackedDataset
    from chainer_ext.iterators import (
        MultiprocessIterator,
        MultithreadIterator,
        SerialIterator,
        ToggleableShufflingMultiprocessIterator,
        ToggleableShufflingMultithreadIterator,
        ToggleableShufflingSerialIterator,
        make_iterators,
    )
    from chainer_ext.iterators.ordering import (
        BlockShuffleOrderSampler,
        BucketOrderSampler,
        BufferShuffleOrderSampler,
        LengthBatchSampler,
        WeightedOrderSampler,
    )
    from chainer_ext.tools import describe, predict, tune
    from chainer_ext.tools.pack import pack
    from chainer_ext.training import (
        AnyTrigger,
        EpochCounter,
        Evaluator,
        ExponentialIntervalTrigger,
        LoaderReport,
        ShufflingEnabler,
    )
    from chainer_ext.training.checkpoint import (
        Checkpoint,
        LoopCheckpoint,
        checkpoints,
        load_weights,
    )
    from chainer_ext.user_code.calling import current_rng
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
