"""How often data crosses between the host and a device. A fetch waits for the device."""

import chainer
import numpy
import pytest
from support import Serial

import chainer_ext
from chainer_ext.data.batches import _batch

pytestmark = pytest.mark.gpu

X, T = numpy.ones((60, 4), "f"), numpy.arange(60, dtype="i") % 3


@pytest.fixture
def copies():
    """The emulator's list of ``(direction, bytes)``, emptied."""
    found = pytest.importorskip("cuda_runtime", reason="only the emulator counts").copies
    found.clear()
    return found


def test_the_evaluator_fetches_once(copies, device):
    model = chainer.links.Classifier(chainer.links.Linear(4, 3))
    test = Serial(chainer.datasets.TupleDataset(X, T), 7, repeat=False, shuffle=False)
    options = {"count": lambda x, t: (t > 0).sum()}
    expected = chainer_ext.Evaluator(test, model, **options)()
    model.to_device(device)
    with chainer.using_device(device):
        result = chainer_ext.Evaluator(test, model, device=device, **options)()
    assert result == pytest.approx(expected, rel=1e-5)
    assert [direction for direction, _ in copies].count("to host") == 1


@pytest.mark.parametrize("source", ["converter", "rows", "bootstrap"])
def test_the_indices_of_a_batch_are_uploaded_once(source, copies, device):
    columns = [chainer.get_device(device).send(column) for column in (X, T, X)]
    if source == "bootstrap":
        view = chainer_ext.BootstrapDataset(tuple(columns), None, 5, 20, 10)
        copies.clear()
        view[0]
    else:
        converter = chainer_ext.concat_examples if source == "converter" else None
        batches = Serial(chainer.datasets.TupleDataset(*columns), 10, converter=converter)
        copies.clear()
        chainer_ext.concat_examples(batches.next())
    assert [direction for direction, _ in copies] == ["to device"]


def test_chainers_converter_uploads_a_batch_without_a_copy_on_the_host(device, monkeypatch):
    batch = Serial(chainer.datasets.TupleDataset(T, T), 10, shuffle=False).next()
    monkeypatch.delattr(_batch, "copy_array")
    assert chainer.dataset.concat_examples(batch, device)[1].get().tolist() == T[:10].tolist()
