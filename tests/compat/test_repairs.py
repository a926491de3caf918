"""Expected values are those of NumPy 1.23, where tox runs these tests without the repairs."""

import io
import math
import threading
import warnings
import zipfile
from importlib import util
from pathlib import Path

import chainer
import chainer.functions as F
import chainer.links as L
import chainer.testing
import numpy
import pytest
from support import load, recording_trainer, run_script, save

import chainer_ext
from chainer_ext.compat._repairs import REPAIRS

pytestmark = pytest.mark.filterwarnings("error")


@pytest.mark.parametrize("module", REPAIRS)
def test_each_repair_finds_its_place_and_keeps_the_line_numbers(module):
    package, _, rest = module.partition(".")
    folder = Path(util.find_spec(package).origin).parent
    source = (folder / f"{rest.replace('.', '/')}.py").read_text()
    for old, new in REPAIRS[module]:
        assert old in source
        assert old.count("\n") == new.count("\n")


@pytest.mark.parametrize(
    ("value", "times", "mean"),
    [
        (numpy.array(1, "f2"), 5000, 1.0),
        (numpy.float32(0.1), 100000, 0.10000000149011612),
        (numpy.uint8(200), 10, 200),
    ],
)
def test_means_keep_their_precision(value, times, mean):
    summary = chainer.reporter.DictSummary()
    for _ in range(times):
        summary.add({"x": value})
    assert float(summary.compute_mean()["x"]) == pytest.approx(mean, rel=1e-10)


def test_weights_do_not_overflow():
    summary = chainer.reporter.Summary()
    for value in (1.0, 2.0):
        summary.add(value, numpy.int8(100))
    assert summary.compute_mean() == 1.5


def test_resize_images():
    for mode in ("bilinear", "nearest"):
        resized = F.resize_images(numpy.ones((1, 1, 4, 4), "f"), (2, 2), mode=mode)
        assert resized.array.tolist() == [[[[1, 1], [1, 1]]]]


@pytest.mark.parametrize("wrap", [numpy.asarray, chainer.Variable])
def test_categorical_log_prob(wrap):
    distribution = chainer.distributions.Categorical(numpy.array([[0.5, 0.5]], "f"))
    assert distribution.log_prob(wrap(numpy.array([0]))).array == pytest.approx([math.log(0.5)])


def test_padding_wraps_around():
    rows = [numpy.array([1, 2], "u1"), numpy.array([3], "u1")]
    assert F.pad_sequence(rows, padding=-1).array.tolist() == [[1, 2], [3, 255]]
    for concat in (chainer.dataset.concat_examples, chainer_ext.concat_examples):
        assert concat(rows, padding=-1).tolist() == [[1, 2], [3, 255]]


class Holder:
    def __init__(self, value):
        self.value = value

    def serialize(self, serializer):
        self.value = serializer("value", self.value)


@pytest.mark.parametrize("format", ["npz", "hdf5"])
@pytest.mark.parametrize(
    ("saved", "into", "loaded"),
    [(numpy.array([1]), 0, 1), (numpy.array([0.5]), 0.0, 0.5), (3, numpy.array(0, "u1"), 3)],
)
def test_loading_scalars(format, saved, into, loaded):
    if format == "hdf5":
        pytest.importorskip("h5py")
    stream, holder = io.BytesIO(), Holder(into)
    getattr(chainer.serializers, f"save_{format}")(stream, Holder(saved))
    stream.seek(0)
    getattr(chainer.serializers, f"load_{format}")(stream, holder)
    assert (holder.value, type(holder.value)) == (loaded, type(into))


def test_float64_options_leave_float32_alone():
    x, option = chainer.Variable(numpy.array([[1, 3]], "f")), numpy.float64(1)
    for y, expected in [
        (L.LayerNormalization(2, eps=option)(x), [-(0.5**0.5), 0.5**0.5]),
        (F.local_response_normalization(x, 3, option, option, option), [1 / 11, 3 / 11]),
    ]:
        F.sum(y).backward()
        assert (y.dtype, x.grad.dtype) == ("f", "f")
        assert y.array[0] == pytest.approx(expected)

    link = L.Linear(2, 1)
    chainer.optimizers.SMORMS3(option, option).setup(link).update(lambda: F.sum(link(x)))
    assert {array.dtype.name for array in link.W.update_rule.state.values()} == {"float32"}


def test_as_strided_both_ways():
    x = chainer.Variable(numpy.arange(3, dtype="f"))
    y = F.as_strided(x, (2, 2), (1, 1), 0)
    F.sum(y).backward()
    assert (y.array.tolist(), x.grad.tolist()) == ([[0, 1], [1, 2]], [1, 2, 1])


def test_fix():
    assert F.fix(numpy.array([-1.5, 1.5], "f")).array.tolist() == [-1, 1]


def test_maxout_with_functions_as_initializers():
    def count(array):
        array[...] = numpy.arange(array.shape[1]).reshape(-1, *[1] * (array.ndim - 2))

    linear = L.Maxout(1, 2, 2, initialW=count, initial_bias=count).linear
    assert linear.W.array.ravel().tolist() == linear.b.array.tolist() == [0, 1, 0, 1]


def test_the_stock_multiprocess_iterator():
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "This process .* is multi-threaded")
        with chainer.iterators.MultiprocessIterator([1, 2], 2, shuffle=False, n_processes=1) as it:
            assert it.next() == [1, 2]


@pytest.mark.parametrize(
    ("requirement", "met"), [("numpy>=1.0", True), ("numpy<1.0", False), ("no-such-one", False)]
)
def test_requirements_in_chainer_testing(requirement, met):
    from chainer.testing import doctest_helper

    for decorator, skips in [
        (chainer.testing.with_requires, not met),
        (chainer.testing.without_requires, met),
    ]:
        assert getattr(decorator(requirement)(lambda: None), "__unittest_skip__", False) == skips
    assert doctest_helper.skipif_requires_satisfied(requirement) == met


def test_chainermn_unpacks_gradients_of_another_dtype():
    from chainermn.communicators._memory_utility import unpack_params

    class Buffer(list):
        def to_device(self, array, *_):
            self.append(array)

    parameter, buffer = chainer.Parameter(numpy.ones(2, "f")), Buffer()
    unpack_params([parameter], "data", buffer, numpy.float16, False)
    assert [(array.dtype, array.tolist()) for array in buffer] == [("f2", [1, 1])]


@pytest.mark.parametrize("writer", ["ThreadWriter", "ThreadQueueWriter"])
def test_background_writers_save_the_weights_of_their_own_iteration(writer, tmp_path):
    trained_on = threading.Event()

    def save_late(path, target):
        trained_on.wait()
        chainer.serializers.save_npz(path, target)

    write = getattr(chainer.training.extensions.snapshot_writers, writer)(save_late)
    link = L.Linear(1, 1, initialW=1)
    write("saved", str(tmp_path), chainer.serializers.npz.serialize(link))
    link.W.array += 1
    trained_on.set()
    write.finalize()
    with numpy.load(tmp_path / "saved") as saved:
        assert saved["W"] == 1


@pytest.mark.skipif(chainer.backends.cuda._cupy_major < 14, reason="needs CuPy 14")
def test_no_advice_to_install_a_cudnn_that_cupy_cannot_use(tmp_path):
    script = "import chainer; chainer.backends.cuda.check_cuda_available()"
    assert "cuDNN" not in run_script(tmp_path, script).stderr


def test_importing_leaves_no_fakes_and_no_warnings(tmp_path):
    script = """
        import sys, warnings
        assert not {"numpy", "chainer"} & set(sys.modules)
        import numpy
        before = dict(vars(numpy))
        warnings.simplefilter("error")
        import chainer, chainer.testing, chainermn
        from chainer_ext import *

        changed = {name for name, value in vars(numpy).items() if before.get(name) is not value}
        print([name for name in changed if f"numpy.{name}" not in sys.modules])
        print([name for name in ("pkg_resources", "numpy.distutils") if name in sys.modules])
    """
    assert run_script(tmp_path, script).stdout == "[]\n[]\n"


def test_a_zipped_image_dataset_takes_an_iterators_indices(make, tmp_path):
    from PIL import Image

    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        for shade in range(3):
            with archive.open(f"{shade}.png", "w") as file:
                Image.new("L", (1, 1), shade).save(file, "png")
    dataset = chainer.datasets.ZippedImageDataset(str(tmp_path / "a.zip"))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # Of forking beside threads.
        assert [x.item() for x in make(dataset, 3, shuffle=False).next()] == [0, 1, 2]


def test_a_trainer_resumes_from_hdf5_with_its_log_and_a_new_extension(tmp_path):
    pytest.importorskip("h5py")

    def build(epochs):
        iterator = chainer_ext.SerialIterator(range(4), 2, shuffle=False)
        trainer = recording_trainer(iterator, (epochs, "epoch"), tmp_path)
        trainer.extend(chainer.training.extensions.LogReport())
        return iterator, trainer

    _, first = build(2)
    first.run()
    chainer.serializers.save_hdf5(tmp_path / "s.h5", first)
    iterator, second = build(3)
    second.extend(
        chainer_ext.ShufflingEnabler(iterator), trigger=chainer_ext.AnyTrigger((3, "epoch"))
    )
    with pytest.warns(UserWarning, match="not saved"):
        chainer.serializers.load_hdf5(tmp_path / "s.h5", second)
    second.run()
    assert [entry["iteration"] for entry in second.get_extension("LogReport").log] == [2, 4, 6]
    assert iterator.shuffling


def test_chainers_multiprocess_iterator_resumes_unshuffled():
    warnings.simplefilter("ignore", DeprecationWarning)  # Of forking beside threads.

    def build():
        return chainer.iterators.MultiprocessIterator(range(6), 2, shuffle=False, n_processes=1)

    with build() as first, build() as second:
        first.next()
        assert load(save(first), second).next() == [2, 3]


def test_the_packages_can_be_imported_afresh(tmp_path):
    script = """
        import sys
        for _ in range(3):
            import chainer_ext, chainer
            for name in [name for name in sys.modules if name.startswith("chainer")]:
                del sys.modules[name]
        print(sum(type(finder).__name__ == "ChainerFinder" for finder in sys.meta_path))
    """
    assert run_script(tmp_path, script).stdout == "1\n"


def test_the_hook_hides_no_package_beside_the_script(tmp_path):
    (tmp_path / "chainer_ext.py").write_text("MINE = 1")
    script = "import chainer, chainer_ext; print(chainer.__version__, chainer_ext.MINE)"
    assert run_script(tmp_path, script).stdout == "7.8.1 1\n"


@pytest.mark.filterwarnings("ignore")
def test_a_model_goes_to_caffes_format_and_back(tmp_path):
    from chainer.exporters import caffe
    from chainer.links.caffe import CaffeFunction

    model = chainer.Sequential(L.Convolution2D(2, 3, 2), F.relu, L.Linear(12, 2))
    x = chainer.Variable(numpy.random.RandomState(0).rand(1, 2, 3, 3).astype("f"))
    caffe.export(model, [x], str(tmp_path))
    loaded = CaffeFunction(str(tmp_path / "chainer_model.caffemodel"))
    (y,) = loaded({"data": x}, [loaded.layers[-1][2][0]])
    numpy.testing.assert_allclose(y.array, model(x).array, rtol=1e-5)


def test_an_old_chainer_gets_a_clear_error(tmp_path):
    (tmp_path / "chainer.py").write_text("__version__ = '5.4.0'")
    done = run_script(tmp_path, "from chainer_ext import SerialIterator", check=False)
    assert "needs Chainer 6.0.0 or later, but 5.4.0" in done.stderr


@pytest.mark.parametrize("batch_size", [2, 4])
def test_a_deconvolution_whose_input_needs_no_gradient(batch_size):
    link, x = (
        chainer.links.Deconvolution2D(4, 2, 3, stride=2),
        numpy.ones((batch_size, 4, 5, 5), "f"),
    )
    gradients = []
    for given in x, chainer.Variable(x):
        link.cleargrads()
        chainer.functions.sum(link(given)).backward()
        gradients.append(link.W.grad.tolist())
    assert gradients[0] == gradients[1]
