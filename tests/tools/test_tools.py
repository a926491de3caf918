import collections
import functools
import random
import time

import chainer
import numpy
import pytest
from support import (
    Computed,
    Multiprocess,
    Multithread,
    Serial,
    assert_same,
    run_ranks,
    write_script,
)

import chainer_ext
from chainer_ext import concat_examples, describe, predict, tune

FAULTS = {
    3: (lambda x, t: 1 / 0, "raises ZeroDivisionError"),
    17: (lambda x, t: (x * numpy.nan, t), "[0] holds a NaN"),
    40: (lambda x, t: (x - numpy.inf, t), "[0] holds an infinity"),
    41: (
        lambda x, t: (x.astype("d"), t),
        "[0] is ndarray of float64, where most are ndarray of float32",
    ),
    99: (lambda x, t: (x[:2], t), "[0] has shape (2,), where 594 have (3,)"),
    200: (lambda x, t: (x[None], t), "[0] has shape (1, 3)"),
    300: (lambda x, t: (x, None), "[1] is NoneType, where most are int"),
    301: (lambda x, t: (x,), "lacks [1]"),
    302: (lambda x, t: (x, t, t), "has [2], which most lack"),
    303: (lambda x, t: {"x": x}, "lacks [0]"),
}


def faulty(i):
    example = numpy.array([0, 1, 2], "f"), int(i) % 2
    return FAULTS[i][0](*example) if i in FAULTS else example


@pytest.mark.parametrize("n_processes", [0, 2])
def test_describe_finds_each_kind_of_problem(n_processes):
    report = describe(Computed(599, faulty), n_processes=n_processes)
    assert {i: text[: len(FAULTS[i][1])] for i, text in report.problems.items()} == {
        i: reason for i, (_, reason) in FAULTS.items()
    }
    assert str(report).splitlines()[3].split()[:7] == [
        "[0]",
        "ndarray",
        "float32",
        "(2-3)",
        "0",
        "to",
        "2",
    ]
    assert list(describe(Computed(599, faulty), 3, n_processes=n_processes).problems) == []


def test_describe_takes_columns_and_draws_names_as_plain_text(tmp_path):
    columns = {
        r"$\price$": numpy.linspace(0, 1, 40),
        "town": [r"$\a$", "b"] * 20,
        "tokens": [[1] * (i % 7) for i in range(40)],
        "picture": numpy.ones((40, 3, 9, 9), "u1"),
    }
    report = describe(columns, n_processes=0)
    assert report.problems == {}
    assert "(0-6)" in str(report) and "2 values" in str(report) and "0.5" in str(report)
    report.plot(tmp_path / "report.svg")
    drawn = (tmp_path / "report.svg").read_text()
    assert all(text in drawn for text in ["lengths", "counts", "examples by index", r"$\a$"])


class Hooked(chainer_ext.EpochDataset):
    ends = 0

    def __len__(self):
        return 6

    def get_example(self, i):
        return numpy.random.rand() + random.random()

    def on_epoch_end(self):
        self.ends += 1


@pytest.mark.parametrize(
    "tool",
    [
        describe,
        lambda dataset: tune(dataset, 4, seconds=0.5),
        lambda dataset: predict(abs, Multithread(dataset, 4, False, seed=0)),
        lambda dataset: predict(abs, Serial(dataset, 4, False, seed=0)),
    ],
)
def test_no_tool_changes_the_generators_or_ends_an_epoch(tool):
    dataset, before = Hooked(), repr((numpy.random.get_state()[1:], random.getstate()))
    tool(dataset)
    assert repr((numpy.random.get_state()[1:], random.getstate())) == before
    assert (dataset.ends, dataset.elapsed_epochs) == (0, 0)


def waiting(draw):
    return Computed(5000, lambda i: time.sleep(0.01) or numpy.float32(draw()))


def test_tune_advises_threads_for_a_dataset_that_waits():
    result = tune(
        waiting(lambda: chainer_ext.current_rng().random()), 4, seconds=4, last_batch="short"
    )
    assert result.best.func is Multithread and result.best.keywords["n_threads"] >= 16
    count = result.best.keywords["n_threads"]
    line = f"chainer_ext.MultithreadIterator(dataset, 4, n_threads={count}, last_batch=...)"
    assert line in str(result) and "must be safe" in str(result)


def test_tune_does_not_advise_what_gives_other_batches():
    result = tune(waiting(numpy.random.rand), 4, seconds=3, start_method="fork")
    assert result.best.func is Multiprocess
    assert all(
        "current_rng()" in x
        for x in str(result).splitlines()
        if "thread" in x and "no time" not in x
    )


def test_tune_raises_what_the_serial_class_raises():
    with pytest.raises(ZeroDivisionError):
        tune(Computed(4, lambda i: 1 / 0), 2)
    with pytest.raises(TypeError, match="n_threads"):
        tune([1], 1, n_threads=2)


SENTENCES = [numpy.full(i % 7 + 1, i, "f") for i in range(30)]


def test_predict_under_a_token_budget(make):
    def function(x):
        assert not (chainer.config.train or chainer.config.enable_backprop)
        chainer.report({"loss": 0}, chainer.Link())
        return {"first": chainer.Variable(x[:, 0]), "all": ([row[row >= 0] for row in x], x)}

    sampler = chainer_ext.LengthBatchSampler(list(map(len, SENTENCES)), 12)
    iterator = make(SENTENCES, repeat=False, batch_sampler=sampler)
    iterator.next(), iterator.finalize()
    found = predict(function, iterator, functools.partial(concat_examples, padding=-1))
    assert_same(found["first"], numpy.arange(30, dtype="f"))
    assert_same(found["all"][0], SENTENCES)
    assert_same([row[row >= 0] for row in found["all"][1]], SENTENCES)


def test_predict_copies_outputs_that_are_reused():
    buffer = numpy.zeros(2, int)
    found = predict(lambda x: numpy.add(x, 1, out=buffer), Serial(range(6), 2, repeat=False))
    assert found.tolist() == [1, 2, 3, 4, 5, 6]


@pytest.mark.filterwarnings("ignore:example")
@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        (abs, {"repeat": True}, "repeat=False"),
        (numpy.sum, {}, "a row for each"),
        (lambda x: [x], {}, "a row for each"),
        (abs, {"last_batch": "drop"}, r"indices \[4\]"),
        (
            abs,
            {"on_error": "replace", "dataset": Computed(5, lambda i: 1 // int(i))},
            r"indices \[0\]",
        ),
    ],
)
def test_what_predict_refuses(function, options, message):
    with pytest.raises(ValueError, match=message):
        predict(
            function,
            Serial(
                **{
                    "dataset": range(5),
                    "batch_size": 2,
                    "repeat": False,
                    "shuffle": False,
                    **options,
                }
            ),
        )


def test_predict_on_three_ranks(tmp_path):
    script = """
        import os, chainermn, chainer_ext
        ranks = chainermn.create_communicator("naive")
        for size in (3, 11):  # With 3 examples, one rank has no batch.
            iterator = chainer_ext.SerialIterator(range(size), 2, repeat=False, shard=ranks)
            found = chainer_ext.predict(lambda x: -x, iterator, communicator=ranks)
            os.write(1, b"%d" % (found.tolist() == list(range(0, -size, -1))))
    """
    assert run_ranks(write_script(tmp_path, script), ranks=3).stdout == "1" * 6


@pytest.mark.parametrize("with_labels", [False, True])
def test_describe_gives_each_column_of_a_frame_a_line(with_labels):
    frame = pytest.importorskip("pandas").DataFrame({"self": [1.5, None, 3.5], 7: [1, 2, 6]})
    report = describe((frame, numpy.arange(3)) if with_labels else frame)
    assert list(report.problems) == [1] and "['self'] holds a NaN" in report.problems[1]
    (line,) = (line for line in str(report).splitlines() if "[7]" in line)
    assert line.split()[1:] == ["scalar", "int64", "()", "1", "to", "6", "3"]


def with_a_nan(make):
    rows = [make() for _ in range(40)]
    rows[7] = make(numpy.nan)
    return rows


@pytest.mark.parametrize(
    "rows",
    [
        numpy.array(with_a_nan(lambda x=1: (1, x)), [("n", "i8"), ("close", "f8")]),
        with_a_nan(lambda x=1: {"objects": [{"name": "cat", "box": numpy.full(4, x, "f")}]}),
        with_a_nan(lambda x=1: [("cat", [1, x]), ("dog", None)]),
        with_a_nan(lambda x=1.0: collections.UserDict(scores=[1, x])),
        with_a_nan(lambda x=1: numpy.ma.masked_array([1.0], [x != 1])),
    ],
)
def test_describe_finds_a_nan_wherever_it_lies(rows):
    assert list(describe(rows, n_processes=0).problems) == [7]


@pytest.mark.parametrize(
    "rows",
    [
        [{"rating": n / 4 if n % 4 else n // 4} for n in range(40)],
        [[("word", 1)] * (n % 9 + 1) for n in range(90)],
        [(("a",) * (n % 5 + 1), 0) for n in range(90)],
        [{"words": ["a"] * (1 + (n == 3))} for n in range(200)],
    ],
)
def test_describe_does_not_fault_sound_rows(rows):
    assert describe(rows, n_processes=0).problems == {}


def test_describe_gives_percentiles_and_channels_and_a_figure_that_marks_problems():
    pictures = numpy.random.RandomState(0).rand(100, 3, 8, 8) * [[[1]], [[2]], [[4]]]
    pictures[33, 0, 0, 0] = numpy.nan
    report = describe((pictures, [[0] * (n + 1) for n in range(100)]), n_processes=0)
    assert "Lengths of [1]: 5% up to 5, 50% up to 50, 95% up to 95, 99% up to 99" in str(report)
    sound = numpy.delete(pictures, 33, 0)
    for numbers in sound.mean((0, 2, 3)), sound.std((0, 2, 3)):
        assert f"[{', '.join(f'{x:.4g}' for x in numbers)}]" in str(report)
    figure = report.plot()
    assert "33: problem" in [axes.get_xlabel() for axes in figure.get_axes()]
    assert figure._repr_png_().startswith(b"\x89PNG")


def test_tune_tries_workers_although_one_batch_takes_all_its_time():
    assert tune(waiting(lambda: 1), 40, seconds=0.3).best.func is Multithread


def test_what_tune_picks_takes_what_tune_took():
    columns = numpy.ones((50, 4), "f"), numpy.arange(50)
    result = tune(columns, 10, seconds=0.3)
    with result.best(columns, 10) as iterator:
        assert [x.shape for x in concat_examples(iterator.next())] == [(10, 4), (10,)]
    assert "make_iterators(dataset, None, 10" in str(result)


def test_predict_joins_the_rows_of_items_that_are_batches(make):
    x = numpy.arange(100.0)
    view = chainer_ext.BootstrapDataset(x, -x, 2, 20, 10, validation_size=30)
    iterator = make(view.validation, 1, repeat=False)
    found = predict(lambda x, t: x, iterator, chainer_ext.unwrap_batch)
    assert_same(found, numpy.concatenate([item[0] for item in view.validation[:]]))


def test_predict_says_how_to_leave_labels_out():
    iterator = Serial([(numpy.ones(2, "f"), 1)], 1, repeat=False)
    with pytest.raises(TypeError, match="lambda x, t: model"):
        predict(chainer.Sequential(lambda x: x), iterator)


def test_predict_joins_dicts_by_key():
    def function(x):
        return {"a": x, "b": -x} if x[0] else {"b": -x, "a": x}

    found = predict(function, Serial(range(4), 2, repeat=False, shuffle=False))
    assert (found["a"].tolist(), found["b"].tolist()) == ([0, 1, 2, 3], [0, -1, -2, -3])
