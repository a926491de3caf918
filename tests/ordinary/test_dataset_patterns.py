"""What ordinary datasets do, with Chainer itself as the judge. See harness.py."""

import argparse
import collections
import copy
import csv
import itertools
import logging
import os
import random
import tempfile
import threading

import chainer
import chainer.functions as F
import harness
import numpy
import pytest
from chainer import datasets
from chainer.dataset import concat_examples
from harness import (
    BATCH,
    GLOBAL,
    OWN,
    PROCESSES,
    SERIAL,
    SIZE,
    WORKERS,
    Examples,
    Net,
    Script,
    features,
    labels,
    pairs,
    pictures,
)

table = harness.Table()
Graph = collections.namedtuple("Graph", "atoms bonds")


class Molecule:
    def __init__(self, atoms, label):
        self.atoms, self.label = atoms, label


# Datasets: kinds of data


@table.dataset()
def tuple_of_arrays():
    """Inputs and labels are two arrays in a TupleDataset."""
    return datasets.TupleDataset(features(), labels())


@table.dataset()
def bare_array():
    """An array without labels is the dataset, and its last batch wraps around."""
    return features()[:16]


@table.dataset()
def tuple_of_rows():
    """The examples are equally long vectors, in a tuple."""
    return tuple(features())


@table.dataset()
def tuple_of_a_few_recordings():
    """Six recordings of unequal lengths are the whole dataset."""
    recordings = tuple(numpy.arange(20 + n, dtype="f") for n in range(6))
    return Script(recordings, use=lambda batch: concat_examples(batch, padding=0))


@table.dataset()
def tuple_of_a_few_pairs():
    """A toy problem is typed as a tuple of inputs and labels."""
    return tuple((row, i % 2) for i, row in enumerate(features()[:6]))


@table.dataset()
def list_with_python_labels():
    """A list holds an array, an int and a float for each example."""
    return [(row, i % 3, i / 2) for i, row in enumerate(features())]


@table.dataset()
def dict_examples():
    """Each example is a dict of an input, a target and a mask."""

    class Voices(Examples):
        def get_example(self, i):
            return {"input": self.x[i], "target": self.x[i] * 2, "mask": self.x[i] > 0}

    return Voices()


@table.dataset()
def index_in_the_example():
    """The example carries the index that the dataset was asked for."""

    class Indexed(Examples):
        def get_example(self, i):
            return self.x[i], i

    return Indexed()


@table.dataset()
def sentences_of_many_lengths():
    """Pairs of sentences reach the model as two lists."""
    corpus = [(numpy.arange(i + 1), numpy.arange(i % 4 + 1)) for i in range(SIZE)]
    return Script(corpus, use=lambda batch: [list(side) for side in zip(*batch)])


@table.dataset()
def padded_fields():
    """The converter pads frames with zeros and their labels with -1."""

    class Utterances(Examples):
        def get_example(self, i):
            return self.x[: i % 5 + 1], labels()[: i % 5 + 1]

    return Script(Utterances(), use=lambda batch: concat_examples(batch, padding=(0, -1)))


@table.dataset()
def transposed_pictures():
    """A picture is a view with its channels first and in reverse."""

    class Pictures(Examples):
        def get_example(self, i):
            return self.pictures[i].transpose(2, 0, 1)[::-1], numpy.array(i % 3, "i")

    return Pictures(pictures=pictures())


@table.dataset()
def input_is_the_target():
    """An autoencoder's example holds one array twice."""
    return datasets.TransformDataset(features(), lambda x: (x, x))


@table.dataset()
def names_beside_arrays():
    """An example has a file name, and None for a missing annotation."""

    class Named(Examples):
        def get_example(self, i):
            return self.x[i], f"{i:03}.png", None if i % 4 else [0, 0, 5, 5]

    return Script(Named(), use=list)


@table.dataset()
def named_tuples():
    """The converter reads the fields of a named tuple."""

    class Molecules(Examples):
        def get_example(self, i):
            return Graph(atoms=self.x[i], bonds=[(0, 1), (1, int(i) % 3)])

    return Script(Molecules(), use=lambda batch: [graph.bonds for graph in batch])


@table.dataset()
def variables():
    """Examples are Variables, which the script stacks."""
    dataset = datasets.TransformDataset(features(), chainer.Variable)
    return Script(dataset, use=lambda batch: F.stack(list(batch)))


@table.dataset()
def nested_wrappers():
    """Two datasets are joined, and then split under a seed."""
    both = datasets.ConcatenatedDataset(*(datasets.DictDataset(x=k * features()) for k in (1, 2)))
    return datasets.split_dataset_random(both, SIZE, seed=0)[0]


# Datasets: files


@table.dataset()
def picture_files():
    """A LabeledImageDataset reads PNG files."""
    Image = pytest.importorskip("PIL.Image")
    for i, picture in enumerate(pictures()):
        Image.fromarray(picture).save(f"{i}.png")
    return datasets.LabeledImageDataset([(f"{i}.png", i % 3) for i in range(SIZE)])


@table.dataset()
def resized_by_opencv():
    """A transform resizes each picture with OpenCV."""
    cv2 = pytest.importorskip("cv2")
    return datasets.TransformDataset(pictures(), lambda picture: cv2.resize(picture, (4, 4)))


@table.dataset()
def data_frame():
    """The dataset looks its rows up in a pandas frame."""
    pandas = pytest.importorskip("pandas")

    class Rows(Examples):
        def get_example(self, i):
            row = self.frame.iloc[i]
            return row[["a", "b"]].to_numpy("f"), row["c"]

    return Rows(frame=pandas.DataFrame(features(), columns=["a", "b", "c"]))


@table.dataset()
def open_hdf5_file():
    """The dataset holds an open HDF5 file."""
    h5py = pytest.importorskip("h5py")
    with h5py.File("data.h5", "w") as file:
        file["x"] = features()

    class Stored(Examples):
        def get_example(self, i):
            return self.file["x"][i]

    return Stored(file=h5py.File("data.h5", "r"))


@table.dataset()
def mapped_array():
    """The inputs are mapped from a file that is too large to load."""
    numpy.save("x.npy", features())
    return datasets.TupleDataset(numpy.load("x.npy", mmap_mode="r"), labels())


@table.dataset(varies_in=WORKERS)
def lazily_opened_file():
    """A file of records is opened by the first read."""
    features().tofile("records")

    class Records(Examples):
        def get_example(self, i):
            if self.file is None:
                self.file = open("records", "rb")  # noqa: SIM115
            return numpy.frombuffer(os.pread(self.file.fileno(), 12, 12 * int(i)), "f")

    return Records(file=None)


@table.dataset()
def spent_csv_reader():
    """The reader that the constructor has used up stays in an attribute."""
    numpy.savetxt("table.csv", features(), delimiter=",")

    class Rows(Examples):
        def __init__(self):
            with open("table.csv") as file:
                self.reader = csv.reader(file)
                self.rows = list(self.reader)

        def get_example(self, i):
            return numpy.array(self.rows[i], "f")

    return Rows()


@table.dataset()
def logger():
    """The dataset logs what it reads to a file."""
    log = logging.Logger("data")
    log.addHandler(logging.FileHandler("data.log"))

    class Talkative(Examples):
        def get_example(self, i):
            self.log.info("reading %d", i)
            return self.x[i]

    return Talkative(log=log)


# Datasets: what the script does with a batch


@table.dataset()
def batch_sorted_in_place():
    """The converter sorts the batch by length, as a recurrent net needs."""

    def longest_first(batch):
        batch.sort(key=len, reverse=True)
        return concat_examples(batch, padding=-1)

    return Script([numpy.arange(i % 5 + 1) for i in range(SIZE)], use=longest_first)


@table.dataset()
def batch_split_over_devices():
    """The updater gives every other example to each of two devices."""
    return Script(pairs(), use=lambda batch: [concat_examples(batch[k::2]) for k in range(2)])


@table.dataset()
def examples_scaled_in_place():
    """The converter writes into the arrays that the dataset has computed."""

    def normalize(batch):
        for picture in batch:
            picture /= 255
        return concat_examples(batch)

    return Script(datasets.TransformDataset(pictures(), lambda p: p.astype("f")), use=normalize)


@table.dataset(varies_in=[PROCESSES])
def records_updated_by_the_script():
    """The updater notes in each record how often it has been trained on."""
    records = [{"x": row, "visits": 0} for row in features()]

    class Records(Examples):
        def get_example(self, i):
            return self.records[i]

    def visit(batch):
        for record in batch:
            record["visits"] += 1

    return Script(Records(records=records), use=visit, effects=lambda: records)


@table.dataset(varies_in=[PROCESSES])
def one_graph_for_all():
    """All examples share one adjacency matrix, which the converter passes on once."""

    class Signals(Examples):
        def get_example(self, i):
            return self.x[i], self.graph

    def distinct_graphs(batch):
        return list({id(graph): graph for _, graph in batch}.values())

    return Script(Signals(graph=numpy.eye(3, dtype="f")), use=distinct_graphs)


# Datasets: randomness


@table.dataset(random=GLOBAL)
def crop_and_brighten():
    """A transform draws a crop and a brightness from numpy.random."""

    def augment(picture):
        top, left = numpy.random.randint(3, size=2)
        return picture[top : top + 6, left : left + 6] * numpy.random.uniform(0.8, 1.2)

    return datasets.TransformDataset([pictures()[0]] * SIZE, augment)


@table.dataset(random=GLOBAL)
def flip_and_shift():
    """The dataset draws a flip and a shift from Python's random."""

    class Augmented(Examples):
        def get_example(self, i):
            row = self.x[0, ::-1] if random.random() < 0.5 else self.x[0]
            return row.astype(float) + random.gauss(0, 1)

    return Augmented()


@table.dataset(random=GLOBAL, seeded=False)
def noise_without_a_seed():
    """A script that seeds nothing adds noise to its inputs."""
    return datasets.TransformDataset(numpy.ones((SIZE, 3)), numpy.random.normal)


@table.dataset()
def generator_for_each_index():
    """A synthetic example comes from a generator that is seeded with its index."""
    return datasets.TransformDataset(range(SIZE), lambda i: numpy.random.RandomState(i).rand(3))


@table.dataset(random=OWN)
def seeded_synthetic_set():
    """A synthetic set is defined by the seed of the generator that it holds."""

    class Synthetic(Examples):
        def get_example(self, i):
            x = self.rng.uniform(-1, 1, 3)
            return x, x.sum()

    return Synthetic(rng=numpy.random.RandomState(7))


@table.dataset(random=OWN)
def validation_rewinds_itself():
    """A validation set reseeds its generator at index 0, so that all passes are alike."""

    class Noisy(Examples):
        def get_example(self, i):
            if i == 0:
                self.rng.seed(7)
            return self.rng.normal(self.x[0])

    return Script(Noisy(rng=numpy.random.RandomState()), validation=True)


# Datasets: state


@table.dataset()
def transform_holds_the_model():
    """The transform asks the model that is being trained to prepare each input."""

    class Detector(Net):
        def prepare(self, x):
            return x - 0.5

    class Transform:
        def __init__(self, model):
            self.model = model

        def __call__(self, example):
            return self.model.prepare(example[0]), example[1]

    model = Detector()
    return Script(datasets.TransformDataset(pairs(), Transform(model)), model=model)


@table.dataset()
def holds_the_arguments():
    """The dataset holds the script's arguments, of which the run changes another."""
    args = argparse.Namespace(scale=2, lr=0.1)

    class Scaled(Examples):
        def get_example(self, i):
            return self.x[i] * self.args.scale

    def decay(epoch):
        args.lr /= 2

    return Script(Scaled(args=args), before_epoch=decay)


@table.dataset()
def cache_in_a_dict():
    """Each example is computed once, and then comes from a dict."""

    class Cached(Examples):
        def get_example(self, i):
            if i not in self.cache:
                self.misses += 1
                self.cache[i] = numpy.tanh(self.x[i])
            return self.cache[i]

    dataset = Cached(cache={}, misses=0)
    return Script(dataset, effects=lambda: (dataset.cache, dataset.misses))


@table.dataset(varies_in=WORKERS)
def scale_by_count_of_reads():
    """The dataset counts its reads, and takes another picture size for each batch."""

    class Multiscale(Examples):
        def get_example(self, i):
            side = 4 + 2 * (self.reads // BATCH % 3)
            self.reads += 1
            return self.pictures[i, :side, :side]

    dataset = Multiscale(pictures=pictures(), reads=0)
    return Script(dataset, use=list, effects=lambda: dataset.reads)


@table.dataset(varies_in=WORKERS)
def level_set_for_each_epoch():
    """The script raises the dataset's difficulty before each epoch."""

    class Curriculum(Examples):
        def get_example(self, i):
            return self.x[i] * self.level

    dataset = Curriculum(level=1)
    return Script(dataset, before_epoch=lambda epoch: setattr(dataset, "level", epoch + 1))


@table.dataset()
def vocabulary_with_a_counter():
    """A finished vocabulary is a defaultdict that numbered its words with a counter."""
    words = [f"word{i % 7}" for i in range(SIZE)]
    vocabulary = collections.defaultdict(itertools.count().__next__)
    for word in words:
        vocabulary[word]
    dataset = datasets.TransformDataset(words, lambda word: numpy.int32(vocabulary[word]))
    return Script(dataset, effects=lambda: dict(vocabulary))


# Datasets: after ChainerCV, Chainer Chemistry, chainer-gan-lib and chainer/models


@table.dataset()
def getters_for_each_field():
    """The dataset keeps a list of its own bound methods, and calls one for each field."""

    class Sliceable(Examples):
        def __init__(self):
            super().__init__()
            self.getters = [self.get_input, self.get_label]

        def get_input(self, i):
            return self.x[i]

        def get_label(self, i):
            return numpy.int32(i % 3)

        def get_example(self, i):
            return tuple(getter(i) for getter in self.getters)

    return Sliceable()


@table.dataset()
def boxes_of_any_number():
    """A detector's example has as many boxes as its picture shows, which may be none."""

    class Annotated(Examples):
        def get_example(self, i):
            boxes = numpy.ones((i % 3, 4), "f")
            return self.pictures[i], boxes, numpy.zeros(len(boxes), "i")

    return Script(Annotated(pictures=pictures()), use=lambda batch: list(zip(*batch)))


@table.dataset()
def coder_with_a_table():
    """A transform holds a copy of a coder, and encodes each target against its table."""

    class Coder:
        def __init__(self):
            self.anchors = numpy.linspace(-1, 1, 12, dtype="f").reshape(4, 3)

    class Transform:
        def __init__(self, coder):
            self.coder = copy.copy(coder)

        def __call__(self, x):
            return x, self.coder.anchors - x

    return datasets.TransformDataset(features(), Transform(Coder()))


@table.dataset(random=GLOBAL)
def mixed_pairs():
    """Mixup blends each example with a partner that it draws."""

    class Mixed(Examples):
        def get_example(self, i):
            share, partner = numpy.random.beta(1, 1), numpy.random.randint(SIZE)
            return share * self.x[i].astype(float) + (1 - share) * self.x[partner]

    return Mixed()


@table.dataset(random=GLOBAL, seeded=False)
def reseeds_for_each_example():
    """The dataset reseeds numpy.random from the system, against repeats in forked workers."""

    class Crops(Examples):
        def get_example(self, i):
            numpy.random.seed()
            return numpy.random.rand(3)

    return Crops()


@table.dataset(random=GLOBAL)
def copy_task():
    """Each example is drawn afresh, and is its own target."""

    class Copies(Examples):
        def get_example(self, i):
            tokens = numpy.random.randint(1, 1000, 8)
            return {"data": tokens, "label": copy.deepcopy(tokens)}

    return Copies()


@table.dataset()
def questions_about_one_picture():
    """Three examples in a row share a picture, so the arrays are shorter than the dataset."""

    class Questions(Examples):
        def get_example(self, i):
            return self.pictures[i // 3], self.x[i]

    return Questions(pictures=pictures()[:6])


@table.dataset()
def graphs_as_objects():
    """An example is an object of the script's own class, which the converter pads."""
    graphs = [Molecule(features()[: i % 4 + 1], i % 2) for i in range(SIZE)]

    class Molecules(Examples):
        def get_example(self, i):
            return self.graphs[i]

    def pad(batch):
        return concat_examples([graph.atoms for graph in batch], padding=0)

    return Script(Molecules(graphs=graphs), use=pad)


@table.dataset()
def sparse_adjacency():
    """Each molecule has a sparse matrix of its bonds."""
    sparse = pytest.importorskip("scipy.sparse")
    bonds = [sparse.coo_matrix(numpy.eye(i % 3 + 2, dtype="f")) for i in range(SIZE)]
    dataset = datasets.TransformDataset(range(SIZE), lambda i: (features()[i], bonds[i]))
    return Script(dataset, use=list)


@table.dataset()
def arrays_of_objects():
    """Arrays of unequal sizes are kept in an array of objects."""
    atoms = numpy.empty(SIZE, object)
    atoms[:] = [numpy.arange(i % 5 + 1) for i in range(SIZE)]
    dataset = datasets.TupleDataset(atoms, labels())
    return Script(dataset, use=lambda batch: concat_examples(batch, padding=0))


@table.dataset()
def indexer_that_points_back():
    """The dataset holds a helper, which holds the dataset."""

    class Indexed(Examples):
        def get_example(self, i):
            return self.indexer.dataset.x[i]

    dataset = Indexed()
    dataset.indexer = argparse.Namespace(dataset=dataset)
    return dataset


@table.dataset()
def wrapper_that_forwards_attributes():
    """A wrapper answers for every attribute of the dataset within it."""

    class Wrapper:
        def __init__(self, inner):
            self.inner = inner

        def __getattr__(self, name):
            return getattr(self.inner, name)

        def __len__(self):
            return len(self.inner)

        def __getitem__(self, i):
            return self.inner[i]

    return Wrapper(pairs())


# Datasets: what the search for a refilled buffer could harm


@table.dataset()
def windows_of_one_series():
    """Examples are overlapping views of one series, which nobody writes to."""
    series = numpy.arange(SIZE + 4, dtype="f")
    dataset = datasets.TransformDataset(range(SIZE), lambda i: series[i : i + 4])
    return Script(dataset, effects=lambda: series)


@table.dataset(varies_in=[PROCESSES])
def stored_rows_written_by_the_script():
    """The updater writes its targets back through the rows that it is served."""

    class Rows(Examples):
        def get_example(self, i):
            return self.x[i], i

    def smooth(batch):
        for row, _ in batch:
            row *= 0.5

    dataset = Rows()
    return Script(dataset, use=smooth, effects=lambda: dataset.x)


@table.dataset(varies_in=WORKERS)
def one_record_in_every_batch():
    """A few records are served again and again, and the updater raises their priority."""
    records = [{"x": row, "priority": 0} for row in features()[:BATCH]]

    def reprioritize(batch):
        for record in batch:
            record["priority"] += 1

    dataset = datasets.TransformDataset(range(SIZE), lambda i: records[i % BATCH])
    return Script(dataset, use=reprioritize, effects=lambda: records)


@table.dataset()
def missing_values_as_nan():
    """Examples hold NaN, which equals nothing, and the dataset counts its reads."""

    class Gappy(Examples):
        def get_example(self, i):
            self.reads += 1
            return numpy.full(3, numpy.nan), float("nan")

    dataset = Gappy(reads=0)
    return Script(dataset, effects=lambda: dataset.reads)


# Datasets: what the search for edits could harm


@table.dataset(varies_in=WORKERS)
def soft_labels_refreshed():
    """The script writes new targets into their array before each epoch."""
    targets = numpy.zeros((SIZE, 4), "f")
    dataset = datasets.TupleDataset(features(), targets)
    return Script(dataset, before_epoch=lambda epoch: targets.fill(epoch), validation=True)


@table.dataset()
def long_chain_of_nodes():
    """A corpus is a linked list that is deeper than Python's stack."""
    node = None
    for i in range(3000):
        node = argparse.Namespace(word=i, previous=node)

    class Words(Examples):
        def get_example(self, i):
            return self.x[i] * self.last.word

    return Words(last=node)


@table.dataset()
def broadcast_mask():
    """The dataset holds a broadcast view that would not fit into any memory."""

    class Masked(Examples):
        def get_example(self, i):
            return self.x[i] * self.mask[i, :3]

    return Masked(mask=numpy.broadcast_to(numpy.ones(1, "f"), (10**7, 10**7)))


@table.dataset()
def lock_around_reads():
    """The dataset holds a lock, which cannot be pickled."""

    class Locked(Examples):
        def get_example(self, i):
            with self.lock:
                return self.x[i]

    return Locked(lock=threading.Lock())


# Datasets: what the fingerprint could harm


@table.dataset()
def cache_in_an_empty_array():
    """Decoded pictures go into memory from numpy.empty, and a mask says which are there."""

    class Cached(Examples):
        def get_example(self, i):
            if not self.is_there[i]:
                self.cache[i] = numpy.tanh(self.x[i])
                self.is_there[i] = True
            return self.cache[i]

    left_in_memory = numpy.random.default_rng().random((SIZE, 3))
    return Cached(cache=left_in_memory, is_there=numpy.zeros(SIZE, bool))


@table.dataset()
def files_in_a_scratch_folder():
    """Each job copies its files to a folder of its own."""
    folder = tempfile.mkdtemp(dir=".")
    paths = [os.path.join(folder, f"{i}.npy") for i in range(SIZE)]
    for path, row in zip(paths, features()):
        numpy.save(path, row)
    return datasets.TransformDataset(paths, numpy.load)


@table.dataset()
def words_numbered_by_a_set():
    """A vocabulary that is no dataset has another order in each start."""

    class Vocabulary(list):
        pass

    class Sentences(Examples):
        def get_example(self, i):
            return self.x[i] * len(self.words)

    return Sentences(words=Vocabulary(random.SystemRandom().sample(range(99), 40)))


# Datasets: what saving and seeding held generators could harm


@table.dataset(random=OWN)
def picture_and_mask_with_equal_seeds():
    """Two datasets have generators of one seed, so that a picture and its mask move alike."""

    class Shifts(Examples):
        def get_example(self, i):
            return self.rng.uniform()

    def check(batch):
        assert all(picture == mask for picture, mask in batch)

    both = [Shifts(rng=numpy.random.RandomState(3)) for _ in range(2)]
    return Script(datasets.TupleDataset(*both), use=check)


@table.dataset(random=OWN)
def generator_made_by_the_first_read():
    """The dataset makes its generator when it is first read."""

    class Lazy(Examples):
        def get_example(self, i):
            self.rng = self.rng or random.Random(5)
            return self.rng.random()

    return Lazy(rng=None)


@table.dataset(random=OWN)
def generator_shared_with_the_script():
    """The script's one generator serves the dataset and the updater."""
    rng = numpy.random.default_rng(2)
    dataset = datasets.TransformDataset(features(), rng.normal)
    return Script(dataset, use=lambda batch: rng.permutation(len(batch)))


# The tests


@pytest.mark.parametrize("pattern", table.datasets, ids=str)
def test_serial(pattern, tmp_path):
    """The serial iterator gives what Chainer's gives, and leaves the dataset as it does."""
    harness.check_serial(pattern, tmp_path)


@pytest.mark.parametrize("kind", WORKERS)
@pytest.mark.parametrize("pattern", table.datasets, ids=str)
def test_workers(pattern, kind, tmp_path):
    """Workers give what Chainer's give, or where that varies, no error, warning or repeat."""
    harness.check_workers(pattern, kind, tmp_path)


@pytest.mark.parametrize("kind", [SERIAL, PROCESSES])
@pytest.mark.parametrize("pattern", table.datasets, ids=str)
def test_dataset_resumes(pattern, kind, tmp_path):
    """An interrupted run of an unchanged script goes on from its checkpoint."""
    harness.check_dataset_resumes(pattern, kind, tmp_path)
