"""Each contender is a generator of model-ready batches. A peer has several settings to try."""

import functools
import importlib.util
import itertools

import chainer
import numpy

import chainer_ext

CLASSES = {"serial": "Serial", "threads": "Multithread", "processes": "Multiprocess"}


def iterate(module, kind, stacker, on_iterator, dataset, workload, shuffle):
    """`module` has the iterator's class, and `stacker` the converter."""
    converter = workload.converter or stacker.concat_examples
    if workload.padding is not None:
        converter = functools.partial(converter, padding=workload.padding)
    options = {
        "serial": {},
        "threads": {"n_threads": workload.n_threads},
        "processes": {"n_processes": workload.n_processes, "n_prefetch": workload.n_prefetch},
    }[kind]
    if on_iterator and workload.collate and not workload.converter:
        options["converter"] = converter
    make = getattr(module, f"{CLASSES[kind]}Iterator")
    with make(dataset, workload.batch_size, shuffle=shuffle, **options) as iterator:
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
        self.dataset, self.collate, self.padding = dataset, workload.collate, workload.padding
        self.converter = workload.converter

    def __len__(self):
        return len(self.dataset)

    def __getitem__(self, indices):
        if type(self.dataset) is chainer.datasets.TupleDataset:
            return tuple([column.take(indices, 0) for column in self.dataset._datasets])
        if hasattr(self.dataset, "load_batch"):
            return self.dataset.load_batch(indices)
        rows = [self.dataset[i] for i in indices]
        if self.converter:
            return self.converter(rows)
        if isinstance(rows[0], numpy.ndarray):
            return numpy.array(rows)
        if self.padding is not None:
            return tuple(map(self._pad, zip(*rows)))
        return tuple(map(numpy.array, zip(*rows))) if self.collate else rows[0]

    def _pad(self, rows):
        lengths = numpy.array(list(map(len, rows)))
        padded = numpy.full((len(rows), lengths.max()), self.padding, rows[0].dtype)
        padded[numpy.arange(padded.shape[1]) < lengths[:, None]] = numpy.concatenate(rows)
        return padded


def bare(dataset, workload, shuffle):
    return map(Batches(dataset, workload).__getitem__, index_batches(dataset, workload, shuffle))


def _unchanged(batch):
    return batch


def _torch(dataset, workload, shuffle, workers, tensors):
    from torch.utils import data

    workers *= workload.n_processes
    options = {"num_workers": workers, "collate_fn": None if tensors else _unchanged}
    if workers:
        options["prefetch_factor"] = max(2, workload.n_prefetch // workers)
    sampler = index_batches(dataset, workload, shuffle)
    for batch in data.DataLoader(Batches(dataset, workload), None, sampler=sampler, **options):
        if tensors and hasattr(batch, "numpy"):
            batch = batch.numpy()
        elif tensors and workload.collate:
            batch = tuple([tensor.numpy() for tensor in batch])
        elif tensors:
            batch = [(x.numpy(), t.numpy()) for x, t in batch]
        yield batch


def _grain(dataset, workload, shuffle, workers, threads):
    import grain
    from absl import flags

    flags.FLAGS.mark_as_parsed()
    threads *= workload.n_threads
    count = 3 * len(dataset) // workload.batch_size
    batches = numpy.array(list(itertools.islice(index_batches(dataset, workload, shuffle), count)))
    source = grain.MapDataset.source(batches).repeat().map(Batches(dataset, workload).__getitem__)
    loader = source.to_iter_dataset(grain.ReadOptions(threads, 4 * threads))
    if workers:
        loader = loader.mp_prefetch(grain.MultiprocessingOptions(workload.n_processes, 4))
    yield from loader


def _spdl(dataset, workload, shuffle, threads=0):
    from spdl.pipeline import PipelineBuilder

    threads = threads or workload.n_threads
    pipeline = (
        PipelineBuilder()
        .add_source(index_batches(dataset, workload, shuffle))
        .pipe(Batches(dataset, workload).__getitem__, concurrency=2 * threads, output_order="input")
        .add_sink(8)
        .build(num_threads=threads, use_thread_output_queue=True)
    )
    with pipeline.auto_stop():
        yield from pipeline


def _spdl_shared(dataset, workload, shuffle):
    from spdl.pipeline import SharedMemorySegmentPool, iterate_in_subprocess

    def share(number):
        indices = itertools.islice(
            index_batches(dataset, workload, shuffle), number, None, workload.n_processes
        )
        return map(Batches(dataset, workload).__getitem__, indices)

    shares = [
        iterate_in_subprocess(
            functools.partial(share, number),
            mp_context="fork",
            arena=SharedMemorySegmentPool(segment_size=24 << 20, count=8),
        )
        for number in range(workload.n_processes)
    ]
    for iterator in itertools.cycle([iter(share) for share in shares]):
        yield next(iterator)


#: By (way, class). "swapped" changes the class alone.
ITERATORS = {
    (way, kind): functools.partial(iterate, module, kind, stacker, on_iterator)
    for way, (module, stacker, on_iterator) in {
        "Chainer": (chainer.iterators, chainer.dataset, False),
        "swapped": (chainer_ext, chainer.dataset, False),
        "ours": (chainer_ext, chainer_ext, True),
    }.items()
    for kind in CLASSES
}
#: For each peer: the module to import before the clock starts, and its settings.
_PEERS = {
    "PyTorch": (
        "torch",
        {
            "workers": functools.partial(_torch, workers=True, tensors=True),
            "workers, NumPy": functools.partial(_torch, workers=True, tensors=False),
            "inline": functools.partial(_torch, workers=False, tensors=False),
        },
    ),
    "Grain": (
        "grain",
        {
            "workers": functools.partial(_grain, workers=True, threads=False),
            "threads": functools.partial(_grain, workers=False, threads=True),
            "inline": functools.partial(_grain, workers=False, threads=False),
        },
    ),
    "SPDL": (
        "spdl",
        {
            "threads": _spdl,
            "one thread": functools.partial(_spdl, threads=1),
            "workers": _spdl_shared,
        },
    ),
}
PEERS = {name: peer for name, peer in _PEERS.items() if importlib.util.find_spec(peer[0])}
