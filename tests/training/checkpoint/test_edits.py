"""How a run goes on after an edit to the script, which may need ``allow_edits``."""

import functools
import io

import chainer
import chainer.links as L
import numpy
import pytest
from chainer.training import extensions as E
from chainer.training import triggers as T
from small_runs import indices, rate, script, table, train
from support import KINDS, Computed, Serial, load, save, take
from test_chainers_classes import Truncated

import chainer_ext

pytestmark = pytest.mark.filterwarnings(
    "error::RuntimeWarning", "ignore:example 0", "ignore:the run goes on from"
)
edited = functools.partial(script, allow_edits=True)


def iterations(count):
    return count, "iteration"


def over(dataset=None, *arguments, kind=Serial, **options):
    return lambda: kind(table() if dataset is None else dataset, *arguments, **options)


# Other data


@pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
def test_a_later_fold_cannot_take_over_a_finished_run(kind, tmp_path):
    first, second, _ = (x for x, _ in chainer.datasets.get_cross_validation_datasets(table(30), 3))
    train(script(tmp_path, iterations(4), iterator=over(first, 4, kind=kind)))
    with pytest.raises(ValueError, match=r"(?s)finished run.*training data"):
        train(script(tmp_path, iterations(4), iterator=over(second, 4, kind=kind)))
    with pytest.warns(RuntimeWarning, match="training data has other"):
        assert train(edited(tmp_path, iterations(5), iterator=over(second, 4, kind=kind))) == [5]


class Jittered(chainer_ext.EpochDataset):
    def __init__(self):
        super().__init__(seed=int(numpy.random.default_rng().integers(2**60)))

    def __len__(self):
        return 20

    def get_example(self, i):
        return (self.rng(i).normal(size=4) + numpy.random.rand()).astype("f"), numpy.int32(i % 3)


def scaled(factor, noise=lambda: 0):
    return chainer.datasets.TransformDataset(table(), lambda x: (x[0] * factor + noise(), x[1]))


SAME = {
    "rounding": lambda run: scaled(1 + run * 2e-7),
    "a seed that is restored": lambda run: Jittered(),
    "no repetition": lambda run: scaled(1, lambda: numpy.random.default_rng().random()),
    "an example that raises": lambda run: Computed(
        20, lambda i: table()[int(i) // int(i != 0 or run)]
    ),
}


@pytest.mark.parametrize("name", SAME)
def test_what_is_no_other_data(name, tmp_path):
    for run in (0, 1):
        iterator = over(SAME[name](run), 4, on_error="skip")
        trainer = script(tmp_path, iterations(4), iterator=iterator, skip_finished=True)
        assert len(train(trainer)) == 4 - 4 * run


def test_the_fingerprint_disturbs_nothing(make, tmp_path):
    class Counted(Jittered):
        ends = 0

        def on_epoch_end(self):
            self.ends += 1

        def get_example(self, i):
            return numpy.full(4, chainer_ext.current_rng().random(), "f"), numpy.int32(
                self.ends % 3
            )

    def outcome(is_checked):
        trainer = script(tmp_path, iterations(7), iterator=lambda: make(Counted(), 4, seed=1))
        if not is_checked:
            del trainer._extensions["Checkpoint"]
        losses = train(trainer, look=lambda trainer: float(trainer.model.loss.array))
        iterator = trainer.updater.get_iterator("main")
        return losses, iterator.examples_served, iterator.dataset.ends

    assert outcome(True) == outcome(False)


class Holding(chainer.dataset.DatasetMixin):
    def __init__(self, stored):
        self.stored, self.reads = stored, 0

    def __len__(self):
        return 20

    def get_example(self, i):
        self.reads += 1
        return table()[i]


STORED = {
    "array": lambda n: numpy.arange(20.0) + n,
    "paths": lambda n: [f"data/{i + n}.png" for i in range(20)],
    "records": lambda n: [{"text": "a", "label": i % (2 + n)} for i in range(20)],
    "dataset": lambda n: table(30, seed=n),
    "pandas": lambda n: pytest.importorskip("pandas").DataFrame({"a": n, "b": ["x", None] * 10}),
    "polars": lambda n: pytest.importorskip("polars").DataFrame({"a": [n] * 20, "b": ["x"] * 20}),
    "arrow": lambda n: pytest.importorskip("pyarrow").table({"a": [n] * 20}),
}


@pytest.mark.parametrize("name", STORED)
def test_data_is_known_by_what_it_stores_and_no_example_is_computed(name, tmp_path):
    def run(number, stop):
        dataset = Holding(STORED[name](number))
        train(script(tmp_path, iterations(stop), iterator=over(dataset, 4)))
        return dataset

    assert run(0, 3).reads == 12
    with pytest.raises(ValueError, match=r"other values now, in dataset\.stored"):
        run(1, 4)
    run(0, 4)


# Samplers


@pytest.mark.parametrize("limit", [{"max_tokens": 6}, {"max_examples": 3}])
@pytest.mark.parametrize("served", [0, 1, 2])
def test_a_lowered_limit_holds_from_the_next_batch(make, limit, served):
    def iterator(**limits):
        sampler = chainer_ext.LengthBatchSampler([2] * 20, **{"max_tokens": 20, **limits})
        return make(range(20), batch_sampler=sampler, seed=0), sampler

    first, sampler = iterator()
    before = [i for batch in take(first, served) for i in batch][: served % 2 * 10]
    resumed = load(save(first), iterator(**limit)[0])
    vars(sampler).update(limit)
    batches = take(resumed, 8 - served % 2 * 4)
    assert batches == take(first, len(batches))
    assert max(map(len, batches)) == 3
    assert sorted(sum(batches, before)) == list(range(20))


@pytest.mark.parametrize("is_changed", [False, True])
def test_edited_weights_count_unless_the_run_has_changed_them(is_changed, tmp_path):
    def make(chosen, epochs):
        sampler = chainer_ext.WeightedOrderSampler(numpy.arange(20) == chosen)
        change = lambda _: setattr(sampler, "weights", numpy.arange(20) == 9)  # noqa: E731
        extensions = [(change, None, T.OnceTrigger())] * is_changed
        iterator = over(None, 4, order_sampler=sampler)
        return edited(tmp_path, (epochs, "epoch"), iterator=iterator, extensions=extensions)

    train(make(1, 1))
    with pytest.warns(RuntimeWarning, match="weights of the sampler") as caught:
        assert train(make(2, 2), look=indices) == [[9 if is_changed else 2] * 4] * 5
    assert ("are kept" in str(caught[0].message)) == is_changed


SAMPLERS = {
    "none": lambda: {"batch_size": 4},
    "weights": lambda: {
        "batch_size": 4,
        "order_sampler": chainer_ext.WeightedOrderSampler([1] * 20, 12),
    },
    "buckets": lambda: {
        "batch_size": 4,
        "order_sampler": chainer_ext.BucketOrderSampler(range(20), 4),
    },
    "lengths": lambda: {"batch_sampler": chainer_ext.LengthBatchSampler([1] * 20, 4)},
    "fixed": lambda: {"batch_sampler": numpy.arange(20).reshape(4, 5)},
}


@pytest.mark.parametrize(("old", "new"), [(a, b) for a in SAMPLERS for b in SAMPLERS if a != b])
def test_another_sampler_starts_the_epoch_afresh(old, new, tmp_path):
    train(script(tmp_path, iterations(7), iterator=over(**SAMPLERS[old]())))
    with pytest.warns(RuntimeWarning, match="afresh: the epoch of iterator:main"):
        served = train(
            edited(tmp_path, iterations(20), iterator=over(**SAMPLERS[new]())), look=indices
        )
    assert len(served) == 13
    assert new == "weights" or sorted(numpy.concatenate(served)[:20]) == list(range(20))


@pytest.mark.parametrize(
    "sampler",
    [lambda n: chainer_ext.WeightedOrderSampler([1] * 20, n), lambda n: lambda *_: range(n)],
)
def test_an_edited_epoch_size_counts_from_the_next_epoch(sampler, tmp_path):
    train(script(tmp_path, iterations(1), iterator=over(None, 4, order_sampler=sampler(8))))
    assert (
        train(edited(tmp_path, (3, "epoch"), iterator=over(None, 4, order_sampler=sampler(12))))[-1]
        == 8
    )


@pytest.mark.parametrize(
    ("sampler", "key", "value"),
    [
        (lambda: chainer_ext.WeightedOrderSampler([1] * 9), "weights", [numpy.nan] * 9),
        (lambda: chainer_ext.WeightedOrderSampler([1] * 9), "weights", [1.0]),
        (
            lambda: chainer.iterators.ShuffleOrderSampler(numpy.random.RandomState()),
            "generator",
            [7],
        ),
    ],
)
def test_a_damaged_state_of_a_sampler_is_refused_by_its_key(sampler, key, value):
    saved = dict(numpy.load(io.BytesIO(save(Serial(range(9), 2, order_sampler=sampler())))))
    with pytest.raises(ValueError, match=f"damaged: sampler/{key}"):
        load(
            save({**saved, f"sampler/{key}": numpy.array(value)}),
            Serial(range(9), 2, order_sampler=sampler()),
        )


# Optimizers and models


@pytest.mark.parametrize(("period", "expected"), [(99, 0.5), (3, 0.125)])
def test_an_edited_rate_counts_and_scales_what_a_schedule_has_set(
    period, expected, tmp_path, recwarn
):
    def make(lr, stop):
        shift = E.ExponentialShift("lr", 0.5), None, iterations(period)
        optimizer = functools.partial(chainer.optimizers.SGD, lr)
        return edited(tmp_path, iterations(stop), optimizer=optimizer, extensions=[shift])

    train(make(0.1, 7))
    assert train(make(0.5, 8), look=rate) == [expected]
    assert sum("0.025, which is scaled" in str(each.message) for each in recwarn) == (period == 3)


def test_a_rule_that_needs_more_state_keeps_what_it_had(tmp_path):
    def moment(trainer):
        return trainer.model.predictor[0].W.update_rule.state["v"].sum()

    before = train(script(tmp_path, optimizer=chainer.optimizers.Adam), look=moment)[-1]
    amsgrad = functools.partial(chainer.optimizers.Adam, amsgrad=True)
    with pytest.warns(RuntimeWarning, match="afresh.*W/vhat"):
        assert (
            train(edited(tmp_path, iterations(19), optimizer=amsgrad), look=moment)[0]
            > 0.99 * before
        )


def test_recurrent_state_starts_afresh_under_another_batch_size(tmp_path):
    net = lambda: Truncated(L.LSTM(4, 4))  # noqa: E731
    train(script(tmp_path, iterations(3), net=net))
    with pytest.warns(RuntimeWarning, match="recurrent links"):
        assert train(edited(tmp_path, iterations(4), net=net, iterator=over(None, 6))) == [4]


def test_new_keys_and_shapes_start_afresh(tmp_path):
    class Counter(chainer.training.Extension):
        def __init__(self, **counts):
            self.counts = counts

        def __call__(self, trainer):
            self.counts = {key: count + 1 for key, count in self.counts.items()}

        def serialize(self, serializer):
            self.counts = {key: serializer(key, count) for key, count in self.counts.items()}

    train(script(tmp_path, iterations(3), extensions=[Counter(a=0)], extra={"x": numpy.ones(1)}))
    counter, extra = Counter(a=0, b=0), {"x": numpy.zeros(2), "y": numpy.zeros(2)}
    with pytest.warns(RuntimeWarning, match="Counter/b.*extra/x.*shape.*extra/y") as caught:
        train(script(tmp_path, iterations(4), extensions=[counter], extra=extra))
    assert (counter.counts, extra["x"].tolist(), len(caught)) == ({"a": 4, "b": 1}, [0, 0], 1)


# Extensions and triggers


def test_state_goes_to_the_extension_that_is_about_the_same_thing(tmp_path):
    def shifts():
        return [(E.ExponentialShift("lr", x), None, iterations(n)) for x, n in [(0.5, 1), (0.1, 3)]]

    def logs():
        return [E.LogReport(trigger=iterations(n), filename=f"log{n}") for n in (1, 2)]

    train(script(tmp_path, iterations(4), extensions=[*shifts(), *logs()]))
    new, (second, first) = (E.ExponentialShift("momentum", 0.5), None, iterations(3)), logs()[::-1]
    trainer = script(tmp_path, iterations(5), extensions=[new, second, first, *shifts()])
    with pytest.warns(RuntimeWarning, match="afresh: ExponentialShift$"):
        train(trainer)
    assert (trainer.optimizer.momentum, trainer.optimizer.lr) == (0.9, 0.01 * 0.5**5)
    assert (len(first.log), len(second.log)) == (5, 2)


def test_a_best_value_belongs_to_the_key_that_it_watches(tmp_path):
    def make(stop, *keys):
        best = {key: T.MinValueTrigger(key, iterations(1)) for key in keys}
        report = lambda t: chainer.report({"a": t.updater.iteration, "b": 50, "c": 99})  # noqa: E731
        extension = lambda _: None, "save", chainer_ext.AnyTrigger(*best.values())
        train(script(tmp_path, iterations(stop), extensions=[report, extension]))
        return {key: float(trigger._best_value) for key, trigger in best.items()}

    make(3, "a", "b")
    with pytest.warns(RuntimeWarning, match="afresh"):
        assert make(4, "c", "b", "a") == {"a": 1, "b": 50, "c": 99}


def test_a_log_survives_a_change_of_its_trigger(tmp_path):
    train(script(tmp_path, iterations(2), extensions=[E.LogReport(trigger=iterations(1))]))
    log = E.LogReport(trigger=T.TimeTrigger(999))
    with pytest.warns(RuntimeWarning, match="next_time"):
        train(script(tmp_path, iterations(3), extensions=[log], every=T.TimeTrigger(999)))
    assert len(log.log) == 2


def test_numbers_are_the_scripts_to_set(tmp_path):
    def make(points, patience):
        stop = T.EarlyStoppingTrigger(iterations(2), "score", patience)
        shift = E.ExponentialShift("lr", 0.1), None, T.ManualScheduleTrigger(points, "iteration")
        return script(tmp_path, stop, extensions=[shift, lambda _: chainer.report({"score": 1})])

    assert len(train(make([2], 2))) == 6
    assert train(make([2, 8], 3), look=rate) == pytest.approx([1e-3, 1e-4])


def test_a_new_interval_does_not_fire_for_the_past(tmp_path):
    fired = []
    train(script(tmp_path, iterations(7)))
    note = lambda trainer: fired.append(trainer.updater.iteration)  # noqa: E731
    train(script(tmp_path, extensions=[(note, None, (1, "epoch"))]))
    assert fired == [10, 15]
