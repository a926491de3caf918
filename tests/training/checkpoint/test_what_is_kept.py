"""The best checkpoint, milestones and the last finite one, and getting weights out of them."""

import shutil

import chainer
import chainer.functions as F
import chainer.links as L
import numpy
import pytest
from chainer.training.triggers import MinValueTrigger
from small_runs import loop, script, table, train, values
from support import FIXTURES, Serial

import chainer_ext
from chainer_ext import load_weights

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def kept(folder):
    return sorted(int(path.stem.split("iter")[1]) for path in folder.glob("checkpoint-*.npz"))


def net():
    return chainer.Sequential(L.Linear(None, 5), F.dropout, L.Linear(5, 3))


def loss(iteration):
    return {"loss": float(abs(iteration - 4))}


def under_trainer(out, iterations, until=None, **options):
    def reporter(trainer):
        chainer.report(loss(trainer.updater.iteration))

    last = reporter, "reporter", None, -500
    trainer = script(out, (iterations, "iteration"), extensions=[last], **options)
    train(trainer, until)
    return trainer.model


def under_loop(out, iterations, until=None, **options):
    return loop(out, iterations, until, observe=loss, **options)[1]


@pytest.mark.parametrize("run", [under_trainer, under_loop])
def test_the_best_and_the_milestones_outlast_pruning_and_a_resume(run, tmp_path):
    for until in (18, None):
        best = MinValueTrigger("loss", (2, "iteration"))
        milestones = chainer_ext.ExponentialIntervalTrigger(3, "iteration")
        last = run(tmp_path / "out", 40, until, best=best, milestones=milestones, keep=2)
    assert kept(tmp_path / "out") == [3, 4, 6, 12, 24, 35, 40]
    link = L.Classifier(net())
    load_weights(tmp_path / "out", link)
    assert values(link) == values(last)
    load_weights(tmp_path / "out", link, best=True)
    assert values(link) == values(run(tmp_path / "short", 4))


def test_the_periodic_trigger_may_watch_the_validation_loss(tmp_path):
    trainer = script(tmp_path, (3, "epoch"), every=MinValueTrigger("validation/main/loss"))
    trainer.extend(chainer_ext.Evaluator(Serial(table(), 20, repeat=False), trainer.model))
    train(trainer)
    assert kept(tmp_path) == [5, 10, 15]


def test_infinite_weights_are_not_the_last_good_ones(tmp_path):
    def overflow(trainer):
        if trainer.updater.iteration >= 3:
            trainer.model.predictor[0].W.array[0, 0] = numpy.inf

    with pytest.warns(RuntimeWarning) as caught:
        train(
            script(
                tmp_path, (6, "iteration"), every=(1, "iteration"), extensions=[overflow], keep=1
            )
        )
    assert kept(tmp_path) == [2, 6]
    assert any("checkpoint-iter2" in str(each.message) for each in caught)


def test_a_part_of_the_model_is_loaded_by_name_and_a_wrong_name_lists_the_right_ones(tmp_path):
    train(trainer := script(tmp_path))
    link = net()
    for name in ("main", "generator"):
        with pytest.raises(ValueError, match="fits 'main/predictor'"):
            load_weights(tmp_path, link, name=name)
    load_weights(tmp_path / "checkpoint-iter18.npz", link, name="main/predictor")
    assert values(link) == values(trainer.model.predictor)
    with pytest.raises(ValueError, match="no best checkpoint"):
        load_weights(tmp_path, link, best=True)
    with pytest.raises(FileNotFoundError):
        load_weights(tmp_path / "missing", link)


@pytest.mark.parametrize(
    "pattern", ["checkpoint-iter12.npz", "checkpoint_2/*.npz", "checkpoint_3/*.npz"]
)
def test_weights_come_out_of_every_format(pattern):
    path = max(FIXTURES.glob(pattern))
    with numpy.load(path) as file:
        key = next(x for x in file.files if x.startswith("updater/model:") and x.endswith("/W"))
        expected = file[key]
    link = L.Linear(None, len(expected))
    load_weights(path, link, name=key.removeprefix("updater/model:").removesuffix("/W"))
    assert numpy.array_equal(link.W.array, expected)


def test_the_format_3_fixture_resumes(tmp_path):
    folder = shutil.copytree(FIXTURES / "checkpoint_3", tmp_path / "out")
    state = {"seen": []}
    resumed = under_trainer(
        folder, 18, best=MinValueTrigger("loss", (2, "iteration")), extra={"state": state}
    )
    whole = under_trainer(tmp_path / "whole", 18)
    for found, expected in zip(resumed.params(), whole.params()):
        numpy.testing.assert_allclose(found.array, expected.array, atol=1e-6)
    assert state == {"seen": [1.5, "two", None]}
    assert kept(folder) == [4, 7, 14, 18]


def test_a_checkpoint_from_windows_resumes(tmp_path):
    resumed = script(shutil.copytree(FIXTURES / "from_windows" / "run", tmp_path / "out"))
    assert train(resumed)[0] == 8
    train(whole := script(tmp_path / "whole"))
    for found, expected in zip(resumed.model.params(), whole.model.params()):
        numpy.testing.assert_allclose(found.array, expected.array, atol=1e-6)


@pytest.mark.gpu
def test_a_loop_resumes_and_its_weights_load_on_a_gpu(device, tmp_path):
    with chainer.using_device(device):
        chainer.backends.cuda.cupy.random.seed(0)
        _, whole = loop(tmp_path / "whole", 10, device=device)
        chainer.backends.cuda.cupy.random.seed(0)
        loop(tmp_path / "cut", 10, until=9, device=device)
        _, resumed = loop(tmp_path / "cut", 10, device=device)
    on_gpu, on_cpu = L.Classifier(net()).to_device(device), L.Classifier(net())
    for link in on_gpu, on_cpu:
        load_weights(tmp_path / "cut", link)
    assert values(whole) == values(resumed) == values(on_gpu) == values(on_cpu)
    assert on_gpu.predictor[0].W.array.device.id == device
