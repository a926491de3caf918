"""The five workloads. Each dataset is a plain sequence, so every loader can read it."""

import gzip
import io
from pathlib import Path
from typing import Callable, NamedTuple, Optional

import chainer
import numpy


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


class Jpeg:
    """Decodes a 280 x 280 JPEG, a mosaic of Fashion-MNIST, and crops it to 224 as float32 CHW."""

    def __init__(self, images):
        from PIL import Image

        self.files = []
        for tiles in images[: 200 * 300].reshape(200, 10, 10, 3, 28, 28):
            stream = io.BytesIO()
            mosaic = tiles.transpose(0, 3, 1, 4, 2).reshape(280, 280, 3)
            Image.fromarray(mosaic).save(stream, "JPEG")
            self.files.append(stream.getvalue())

    def __len__(self):
        return 60000

    def __getitem__(self, i):
        from PIL import Image

        image = numpy.asarray(Image.open(io.BytesIO(self.files[i % 200])))
        top, left = i % 56, i // 56 % 56
        crop = image[top : top + 224, left : left + 224].transpose(2, 0, 1)
        return numpy.ascontiguousarray(crop, numpy.float32), numpy.int32(i)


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


class Workload(NamedTuple):
    build: Callable  # From Fashion-MNIST's images and labels.
    batch_size: int
    target: Optional[float]  # With our converter, as a multiple of stock.
    serial: bool = False
    n_prefetch: int = 1
    collate: bool = True
    epochs: int = 0  # If not 0, a model is trained for so long.


def _arrays(images, labels):
    return chainer.datasets.TupleDataset(images.reshape(-1, 784).astype("f") / 255, labels)


WORKLOADS = {
    "arrays": Workload(_arrays, 128, 4, serial=True),
    "augment": Workload(Augment, 128, 6),
    "large": Workload(lambda *_: Large(), 32, 4.5),
    "jpeg": Workload(lambda images, _: Jpeg(images), 32, 1.6),
    "speech": Workload(lambda *_: Speech(), 1, 2.5, n_prefetch=8, collate=False),
}
# The augment workload feeding a model: each turn is a whole epoch of training.
WORKLOADS["training"] = Workload(Augment, 128, None, epochs=1)


def mlp_update():
    """Returns a function that makes one training step of a 784-100-100-10 MLP."""
    links, relu = chainer.links, chainer.functions.relu
    mlp = chainer.Sequential(
        links.Linear(784, 100), relu, links.Linear(100, 100), relu, links.Linear(100, 10)
    )
    optimizer = chainer.optimizers.MomentumSGD().setup(links.Classifier(mlp))
    return lambda arrays: optimizer.update(optimizer.target, *arrays)
