import json
from types import SimpleNamespace

import numpy
import pytest
from chainer.training import extensions
from support import Serial, load, recording_trainer, save

from chainer_ext import AnyTrigger, ExponentialIntervalTrigger

#: Arguments, max_interval, and the iterations that fire, at 2.5 iterations an epoch.
TABLES = [
    ((100, "iteration"), None, [100, 200, 400]),
    ((100, "iteration", 1.5), None, [100, 150, 225, 338, 507, 760]),
    ((100, "iteration", 1.1), None, [100, 110, 121, 134, 147, 162]),
    ((100, "iteration", numpy.float32(1.1)), None, [100, 110, 121, 134]),
    ((1, "iteration", 10), None, [1, 10, 100, 1000]),
    ((1, "iteration", 1.3), None, [1, 2, 3, 4, 5, 7, 9, 11, 14]),
    ((10, "iteration"), 25, [10, 20, 40, 65, 90, 115]),
    ((10, "iteration"), 20, [10, 20, 40, 60, 80]),
    ((10, "iteration"), 4, [10, 14, 18, 22]),
    ((1, "epoch"), None, [3, 5, 10, 20, 40]),
    ((0.1, "epoch", 3), None, [1, 3, 7, 21]),
    ((0.4, "epoch", 3), 3, [1, 3, 9, 17, 24]),
]


def firings(trigger, first, last, step=1):
    def at(iteration):
        detail, previous = (n * 2 // 5 + n * 2 % 5 / 5 for n in (iteration, iteration - 1))
        return SimpleNamespace(
            updater=SimpleNamespace(
                iteration=iteration, epoch_detail=detail, previous_epoch_detail=previous
            )
        )

    answers = {n: {trigger(at(n)), trigger(at(n))} for n in range(first, last + 1, step)}
    assert all(len(answer) == 1 for answer in answers.values())
    return [n for n, answer in answers.items() if answer == {True}]


@pytest.mark.parametrize(("arguments", "max_interval", "table"), TABLES)
def test_the_table_holds_from_every_resume_point(arguments, max_interval, table):
    def build():
        return ExponentialIntervalTrigger(*arguments, max_interval=max_interval)

    trigger = build()
    assert firings(build(), 0, table[-1]) == table
    for stop in range(table[-1]):
        firings(trigger, stop, stop)
        end = min(stop + 60, table[-1])
        rest = [n for n in table if stop < n <= end]
        assert firings(load(save(trigger), build()), stop + 1, end) == rest
        assert firings(build(), stop + 1, end) == rest  # Added after the resume.
        assert firings(load(save({}), build()), stop + 1, end) == rest


def test_a_trigger_that_is_seldom_asked_misses_nothing():
    assert firings(ExponentialIntervalTrigger(10, "iteration"), 7, 90, step=7) == [14, 21, 42, 84]


def test_any_trigger_from_every_resume_point():
    def build():
        return AnyTrigger(ExponentialIntervalTrigger(1, "iteration"), (2, "epoch"))

    table = [1, 2, 4, 5, 8, 10, 15, 16, 20]
    for stop in range(20):
        trigger = build()
        before = firings(trigger, 1, stop)
        assert before + firings(load(save(trigger), build()), stop + 1, 20) == table


@pytest.mark.parametrize("stop", range(1, 21, 3))
@pytest.mark.parametrize("wrap", [lambda trigger: trigger, AnyTrigger])
@pytest.mark.parametrize(
    ("schedule", "table"), [((2, "iteration"), [2, 4, 8, 16]), ((0.5, "epoch"), [2, 3, 5, 10, 20])]
)
def test_one_object_serves_log_report_and_extend(schedule, table, wrap, stop, tmp_path):
    def build(iterations):
        trainer = recording_trainer(Serial(range(5), 2), (iterations, "iteration"), tmp_path)
        trigger = wrap(ExponentialIntervalTrigger(*schedule))
        trainer.extend(extensions.LogReport(trigger=trigger), trigger=trigger)
        return trainer

    first = build(stop)
    first.run()
    load(save(first), build(21)).run()
    assert [entry["iteration"] for entry in json.loads((tmp_path / "log").read_text())] == table


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: ExponentialIntervalTrigger(0, "epoch"), ValueError, "period.*0"),
        (lambda: ExponentialIntervalTrigger(numpy.nan, "epoch"), ValueError, "period.*nan"),
        (lambda: ExponentialIntervalTrigger("1", "epoch"), TypeError, "period.*'1'"),
        (lambda: ExponentialIntervalTrigger(1, "step"), ValueError, "unit.*'step'"),
        (lambda: ExponentialIntervalTrigger(1, "epoch", 1), ValueError, "factor.*1"),
        (
            lambda: ExponentialIntervalTrigger(1, "epoch", max_interval=0),
            ValueError,
            "max_interval",
        ),
        (AnyTrigger, ValueError, "empty"),
        (lambda: AnyTrigger(1, "epoch"), TypeError, "not 1"),
        (lambda: AnyTrigger((1, "step")), ValueError, "unit.*'step'"),
    ],
)
def test_bad_arguments(build, error, message):
    with pytest.raises(error, match=message):
        build()
