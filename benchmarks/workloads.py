"""The workloads. Each dataset is a plain sequence, so every loader can read it."""

import functools
import gzip
import io
import os
import time
from pathlib import Path
from typing import Callable, NamedTuple, Optional

import chainer
import numpy

import chainer_ext


def fashion_mnist(folder):
    def read(name, offset):
        data = gzip.decompress(Path(folder, name).read_bytes())
        return numpy.frombuffer(data, numpy.uint8, offset=offset).copy()

    images = read("train-images-idx3-ubyte.gz", 16).reshape(-1, 28, 28)
    return images, read("train-labels-idx1-ubyte.gz", 8).astype(numpy.int32)


class Augment:
    """A 28 x 28 uint8 image to float32, with a random flip."""

    def __init__(self, images, labels):
        self.images, self.labels = images, labels
        self.flip_rate = 0.5

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, i):
        image = self.images[i].astype(numpy.float32) / 255
        if numpy.random.rand() < self.flip_rate:
            image = image[:, ::-1].copy()  # PyTorch refuses negative strides.
        return image, self.labels[i]


class Large:
    """A 3 x 224 x 224 uint8 image to float32."""

    def __init__(self):
        self.images = numpy.random.default_rng(0).integers(256, size=(256, 3, 224, 224), dtype="u1")

    def __len__(self):
        return 60000

    def __getitem__(self, i):
        return self.images[i % 256].astype(numpy.float32), numpy.int32(i)


class Pictures:
    """Decodes 280 x 280 JPEGs, mosaics of Fashion-MNIST, from memory or from files in `folder`."""

    def __init__(self, images, length, folder=None):
        from PIL import Image

        self.files, self.length = [], length
        for tiles in images[: 200 * 300].reshape(200, 10, 10, 3, 28, 28):
            stream = io.BytesIO()
            mosaic = tiles.transpose(0, 3, 1, 4, 2).reshape(280, 280, 3)
            Image.fromarray(mosaic).save(stream, "JPEG")
            self.files.append(stream.getvalue())
        if folder:
            contents, self.files = self.files, [Path(folder, f"{i}.jpg") for i in range(3200)]
            for i, path in enumerate(self.files):
                path.write_bytes(contents[i % 200])

    def __len__(self):
        return self.length

    def __getitem__(self, i):
        from PIL import Image

        file = self.files[i % len(self.files)]
        image = Image.open(io.BytesIO(file) if isinstance(file, bytes) else file)
        return numpy.asarray(image).transpose(2, 0, 1), numpy.int32(i)


def crop(example):
    image, label = example
    top, left = int(label) % 56, int(label) // 56 % 56
    return numpy.ascontiguousarray(image[:, top : top + 224, left : left + 224], "f"), label


def cropped(pictures):
    return chainer.datasets.TransformDataset(pictures, crop)


class Remote:
    """An example waits 2 ms, and one in 50 waits 20 ms."""

    def __len__(self):
        return 60000

    def __getitem__(self, i):
        time.sleep(0.002 if i % 50 else 0.02)
        return numpy.full(784, i, "f"), numpy.int32(i)


def sentences(*_):
    generator = numpy.random.default_rng(0)
    lengths = generator.lognormal(numpy.log(20), 0.5, 400_000).astype(int) + 1
    words = generator.integers(1, 30000, lengths.sum(), numpy.int32)
    rows = [row.copy() for row in numpy.split(words, lengths.cumsum()[:-1])]
    return list(zip(rows[::2], rows[1::2]))


class FlatSentences:
    """The cache that one would make by hand: flat values, one take and a mask."""

    def __init__(self, pairs):
        self.pairs = pairs
        sizes = [numpy.array(list(map(len, side))) for side in zip(*pairs)]
        self.sides = [
            (numpy.concatenate(side), n.cumsum() - n, n) for side, n in zip(zip(*pairs), sizes)
        ]

    def __len__(self):
        return len(self.pairs)

    def __getitem__(self, i):
        return self.pairs[i]

    def load_batch(self, indices):
        batch = []
        for values, starts, lengths in self.sides:
            sizes = lengths[indices]
            steps = numpy.arange(sizes.max())
            batch.append(values.take(starts[indices][:, None] + steps, mode="clip"))
            batch[-1][steps >= sizes[:, None]] = 0
        return tuple(batch)


def decoded_by_hand(dataset):
    images, labels = map(
        numpy.ascontiguousarray, zip(*map(dataset._dataset.__getitem__, range(len(dataset))))
    )
    return cropped(chainer.datasets.TupleDataset(images, labels))


class Speech:
    """One example is a minibatch: 8 log spectrograms of 100 to 500 frames, with labels."""

    def __init__(self):
        self.wave = numpy.random.default_rng(0).normal(size=200000).astype(numpy.float32)
        self.window = numpy.hanning(400).astype(numpy.float32)

    def __len__(self):
        return 60000

    def __getitem__(self, i):
        frames = numpy.lib.stride_tricks.sliding_window_view(self.wave, 400)[::160]
        utterances = []
        for k in range(8):
            length = 100 + (int(i) * 8 + k) * 7919 % 401
            spectrum = numpy.fft.rfft(frames[k : k + length] * self.window)
            features = numpy.log(numpy.abs(spectrum) + 1e-6).astype(numpy.float32)
            utterances.append((features, numpy.full(length // 10, i, numpy.int32)))
        return utterances


def concatenate_sides(rows, device=None):
    return tuple(map(numpy.concatenate, zip(*rows)))


def joined_packs(count, pairs):
    size = len(pairs) // count
    packs = [chainer_ext.pack(pairs[at : at + size]) for at in range(0, len(pairs), size)]
    return chainer.datasets.ConcatenatedDataset(*packs)


def hdf5_column(images, labels, folder):
    import h5py

    with h5py.File(Path(folder, "rows.h5"), "w") as file:
        rows = numpy.random.default_rng(0).random((100_000, 16), "f")
        file.create_dataset("x", data=rows, chunks=(1, 16))
    return h5py.File(Path(folder, "rows.h5"), "r")["x"]


@functools.cache
def _descriptor(path):
    """Kept out of the dataset, since some peers spawn their workers."""
    return os.open(path, os.O_RDONLY)


class Records:
    """100,000 arrays of 4 KiB with labels, read from one file by offset."""

    def __init__(self, images, labels, folder):
        self.folder = Path(folder)
        (self.folder / "records").write_bytes(numpy.random.default_rng(0).bytes(len(self) * 4096))
        self.path = str(self.folder / "records")

    def __len__(self):
        return 100_000

    def __getitem__(self, i):
        record = os.pread(_descriptor(self.path), 4096, i * 4096)
        return numpy.frombuffer(record, "u1"), numpy.int64(i % 10)


class Workload(NamedTuple):
    build: Callable  # From Fashion-MNIST's images and labels, and a folder for files.
    batch_size: int
    n_processes: int = 2
    n_threads: int = 2
    n_prefetch: int = 1
    collate: bool = True
    padding: Optional[int] = None
    #: The updater's converter, if it is not ``concat_examples``.
    converter: Optional[Callable] = None
    #: How we cache the dataset, and how a peer's user would.
    packed: Optional[Callable] = None
    by_hand: Optional[Callable] = None
    steps: int = 0  # If not 0, a turn trains a model for so many.
    start_method: str = "fork"


def _arrays(images, labels, *_):
    return chainer.datasets.TupleDataset(images.reshape(-1, 784).astype("f") / 255, labels)


def _joined(images, labels, *_):
    parts = zip(numpy.array_split(images, 3), numpy.array_split(labels, 3))
    return chainer.datasets.ConcatenatedDataset(*(_arrays(*part) for part in parts))


def _augment(images, labels, *_):
    return Augment(images, labels)


def _jpeg(images, *_):
    return cropped(Pictures(images, 60000))


WORKLOADS = {
    "arrays": Workload(_arrays, 128),
    "joined": Workload(_joined, 128),
    "augment": Workload(_augment, 128),
    "large": Workload(lambda *_: Large(), 32),
    "jpeg": Workload(_jpeg, 32),
    "speech": Workload(lambda *_: Speech(), 1, n_prefetch=8, collate=False),
    "tokens": Workload(sentences, 64, padding=0, packed=chainer_ext.pack, by_hand=FlatSentences),
    "cached": Workload(
        lambda images, *_: cropped(Pictures(images, 3200)),
        32,
        packed=lambda dataset: cropped(chainer_ext.pack(dataset._dataset)),
        by_hand=decoded_by_hand,
    ),
    "remote": Workload(lambda *_: Remote(), 32, n_processes=8, n_threads=32),
    "training": Workload(_augment, 128, steps=60000 // 128),
    "packs": Workload(
        sentences, 64, padding=0, packed=functools.partial(joined_packs, 4), by_hand=FlatSentences
    ),
    "rows": Workload(sentences, 64, converter=concatenate_sides, packed=chainer_ext.pack),
    "hdf5": Workload(
        hdf5_column,
        512,
        packed=lambda x: chainer_ext.make_iterators(x, None, 1)[0].dataset,
    ),
    "records": Workload(Records, 64, packed=lambda x: chainer_ext.pack(x, x.folder / "packed")),
    "packs, 32": Workload(
        sentences, 64, padding=0, packed=functools.partial(joined_packs, 32), by_hand=FlatSentences
    ),
    "jpeg, files": Workload(lambda images, _, folder: cropped(Pictures(images, 60000, folder)), 32),
    "jpeg, forkserver": Workload(_jpeg, 32, start_method="forkserver"),
}


def mlp_optimizer():
    """That of a 784-100-100-10 MLP."""
    links, relu = chainer.links, chainer.functions.relu
    mlp = chainer.Sequential(
        links.Linear(784, 100), relu, links.Linear(100, 100), relu, links.Linear(100, 10)
    )
    return chainer.optimizers.MomentumSGD().setup(links.Classifier(mlp))


def mlp_update():
    """Returns a function that makes one training step."""
    optimizer = mlp_optimizer()
    return lambda arrays: optimizer.update(optimizer.target, *arrays)
