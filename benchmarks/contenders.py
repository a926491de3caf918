"""Each contender is a generator of model-ready batches. A peer has several settings to try."""

import functools
import importlib.util
import itertools
from concurrent.futures import ProcessPoolExecutor

import chainer
import numpy

import chainer_ext

WORKERS = 2


def _chainer(classes, converter, on_iterator, dataset, workload, shuffle):
    options = {"converter": converter} if on_iterator and workload.collate else {}
    if not workload.serial:
        options.update(n_processes=WORKERS, n_prefetch=workload.n_prefetch)
    kind = classes[not workload.serial]
    with kind(dataset, workload.batch_size, shuffle=shuffle, **options) as iterator:
        while True:
            batch = iterator.next()
            yield converter(batch, None) if workload.collate else batch[0]


def index_batches(dataset, workload, shuffle):
    size = workload.batch_size
    while True:
        order = numpy.random.permutation(len(dataset)) if shuffle else numpy.arange(len(dataset))
        yield from order[: len(order) // size * size].reshape(-1, size)


class Batches:
    """A whole batch for a list of indices: the quickest way to feed most peers."""

    def __init__(self, dataset, workload):
        self.dataset, self.serial, self.collate = dataset, workload.serial, workload.collate

    def __len__(self):
        return len(self.dataset)

    def __getitem__(self, indices):
        if self.serial:
            indices = numpy.asarray(indices)
            return tuple([column.take(indices, 0) for column in self.dataset._datasets])
        rows = [self.dataset[i] for i in indices]
        return tuple(map(numpy.array, zip(*rows))) if self.collate else rows[0]


def bare(dataset, workload, shuffle):
    return map(Batches(dataset, workload).__getitem__, index_batches(dataset, workload, shuffle))


def _unchanged(batch):
    return batch


def _torch(dataset, workload, shuffle, workers, whole_batches, tensors):
    from torch.utils import data

    options = {"num_workers": workers, "persistent_workers": bool(workers)}
    if workers:
        options["prefetch_factor"] = max(2, workload.n_prefetch // workers)
    if whole_batches:
        sampler = index_batches(dataset, workload, shuffle)
        options.update(batch_size=None, sampler=sampler, collate_fn=None if tensors else _unchanged)
        loader = data.DataLoader(Batches(dataset, workload), **options)
    else:
        size = workload.batch_size if workload.collate else None
        loader = data.DataLoader(dataset, size, shuffle, **options)
    for batch in itertools.chain.from_iterable(itertools.repeat(loader)):
        if tensors and workload.collate:
            batch = tuple([tensor.numpy() for tensor in batch])
        elif tensors:
            batch = [(x.numpy(), t.numpy()) for x, t in batch]
        yield batch


def _grain(dataset, workload, shuffle, workers, threads):
    import grain
    from absl import flags

    flags.FLAGS.mark_as_parsed()
    count = 20 * len(dataset) // workload.batch_size
    batches = numpy.array(list(itertools.islice(index_batches(dataset, workload, shuffle), count)))
    source = grain.MapDataset.source(batches).repeat().map(Batches(dataset, workload).__getitem__)
    loader = source.to_iter_dataset(grain.ReadOptions(threads, 4 * threads))
    if workers:
        loader = loader.mp_prefetch(grain.MultiprocessingOptions(workers, 4))
    yield from loader


_forked = {}


def _load_forked(indices):
    return _forked["batches"][indices]


def _spdl(dataset, workload, shuffle, threads, processes=False):
    from spdl.pipeline import PipelineBuilder

    _forked["batches"] = Batches(dataset, workload)
    executor = ProcessPoolExecutor(WORKERS) if processes else None
    pipeline = (
        PipelineBuilder()
        .add_source(index_batches(dataset, workload, shuffle))
        .pipe(_load_forked, concurrency=2 * threads, executor=executor, output_order="input")
        .add_sink(8)
        .build(num_threads=threads, use_thread_output_queue=True)
    )
    with pipeline.auto_stop():
        yield from pipeline


def _spdl_shared(dataset, workload, shuffle):
    from spdl.pipeline import SharedMemorySegmentPool, iterate_in_subprocess

    def share(number):
        indices = itertools.islice(index_batches(dataset, workload, shuffle), number, None, WORKERS)
        return map(Batches(dataset, workload).__getitem__, indices)

    shares = [
        iterate_in_subprocess(
            functools.partial(share, number),
            mp_context="fork",
            arena=SharedMemorySegmentPool(segment_size=24 << 20, count=8),
        )
        for number in range(WORKERS)
    ]
    for iterator in itertools.cycle([iter(share) for share in shares]):
        yield next(iterator)


_STOCK = chainer.iterators.SerialIterator, chainer.iterators.MultiprocessIterator
_OURS = (
    chainer_ext.ToggleableShufflingSerialIterator,
    chainer_ext.ToggleableShufflingMultiprocessIterator,
)
partial = functools.partial
CHAINER = {
    "stock": partial(_chainer, _STOCK, chainer.dataset.concat_examples, False),
    "step 1": partial(_chainer, _OURS, chainer.dataset.concat_examples, False),
    "step 2": partial(_chainer, _OURS, chainer_ext.concat_examples, False),
    "step 3": partial(_chainer, _OURS, chainer_ext.concat_examples, True),
}
#: For each peer: the module to import before the clock starts, and its settings.
_PEERS = {
    "PyTorch": (
        "torch",
        {
            "workers, default collate": partial(
                _torch, workers=WORKERS, whole_batches=False, tensors=True
            ),
            "workers, batch sampler": partial(
                _torch, workers=WORKERS, whole_batches=True, tensors=True
            ),
            "workers, NumPy batches": partial(
                _torch, workers=WORKERS, whole_batches=True, tensors=False
            ),
            "no workers, NumPy batches": partial(
                _torch, workers=0, whole_batches=True, tensors=False
            ),
        },
    ),
    "Grain": (
        "grain",
        {
            "workers": partial(_grain, workers=WORKERS, threads=0),
            "threads": partial(_grain, workers=0, threads=WORKERS),
            "no workers": partial(_grain, workers=0, threads=0),
        },
    ),
    "SPDL": (
        "spdl",
        {
            "threads": partial(_spdl, threads=WORKERS),
            "one thread": partial(_spdl, threads=1),
            "process pool": partial(_spdl, threads=WORKERS, processes=True),
            "subprocesses, shared memory": _spdl_shared,
        },
    ),
}
PEERS = {name: peer for name, peer in _PEERS.items() if importlib.util.find_spec(peer[0])}
