"""What a resume restores of the user's own objects."""

import collections
import contextlib
import enum
import io
import pathlib
import random
import shutil
import time
import tracemalloc
import warnings
import weakref

import chainer
import numpy
import pytest
from chainer import training
from support import FIXTURES, assert_same

import chainer_ext

ROWS = numpy.arange(1, 37, dtype="f").reshape(12, 3) / 36


class Stop(Exception):
    pass


class Net(chainer.Chain):
    def __init__(self, width=1):
        super().__init__()
        self.beta = 1.0
        with self.init_scope():
            self.layer = chainer.links.Linear(3, width)

    def forward(self, x):
        self.output = self.layer(x)
        return self.beta * chainer.functions.mean((self.output - 1) ** 2)


class Rows(chainer.dataset.DatasetMixin):
    def __init__(self):
        self.scale = 1

    def __len__(self):
        return len(ROWS)

    def get_example(self, i):
        return ROWS[i] * self.scale


class Pool:
    def __init__(self, size=3):
        self.size, self.items, self.xp = size, collections.deque(), numpy

    def put(self, item):
        self.items.append(item)
        if len(self.items) > self.size:
            self.items.popleft()


class Holder(training.Extension):
    def __init__(self, act, **attributes):
        vars(self).update(attributes, act=act)

    def __call__(self, trainer):
        self.act(self, trainer.updater.iteration)


def build(out, *extensions, model=None, iterator=None, optimizer=None, until=None, **options):
    numpy.random.seed(0)
    optimizer = (optimizer or chainer.optimizers.SGD(0.1)).setup(model or Net())
    iterator = iterator or chainer_ext.SerialIterator(Rows(), 4, seed=0)
    updater = training.StandardUpdater(iterator, optimizer)
    trainer = training.Trainer(updater, (18, "iteration"), out=str(out))
    trainer.extend(chainer_ext.Checkpoint((6, "iteration"), **options))
    for extension in extensions:
        trainer.extend(extension)
    stops = [until]

    def interrupt(_):
        if updater.iteration in stops:
            stops.clear()
            raise Stop

    trainer.extend(interrupt, priority=-1)
    return trainer


def run(trainer):
    """Returns the text of all warnings."""
    with contextlib.suppress(Stop), warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always", RuntimeWarning)
        trainer.run(show_loop_exception_msg=False)
    return " ".join(str(x.message) for x in said if x.category is RuntimeWarning)


def train(*arguments, **options):
    return run(build(*arguments, **options))


def test_extra_takes_a_deque_and_a_plain_object(tmp_path):
    """A deque and an image pool can be named in `extra`, and are loaded in place."""
    for until in (8, None):
        recent, pool = collections.deque(maxlen=14), Pool(14)

        def fill(trainer, recent=recent, pool=pool):
            recent.append(trainer.updater.iteration)
            pool.put(numpy.full(2, trainer.updater.iteration))

        assert not train(tmp_path, fill, until=until, extra={"recent": recent, "pool": pool})
    assert list(recent) == [x[0] for x in pool.items] == list(range(5, 19))


def test_containers_and_text_outlast_two_resumes(tmp_path):
    """Sets, strings, default dicts and objects that the run has made all come back, twice."""

    def act(self, iteration):
        self.seen.add(iteration)
        self.groups[iteration % 2].append((iteration, "x"))
        self.name += "."
        if iteration == 2:
            self.made = collections.deque([ROWS[0].copy()], 5)

    for until in (8, 14, None):
        holder = Holder(act, seen=set(), groups=collections.defaultdict(list), name="")
        assert not train(tmp_path, holder, until=until)
    assert holder.seen == set(range(1, 19)) and holder.name == "." * 18
    assert holder.groups[0] == [(n, "x") for n in range(2, 19, 2)]
    assert holder.made.maxlen == 5 and numpy.array_equal(holder.made[0], ROWS[0])


def test_an_object_with_a_late_file_starts_afresh_and_is_named(tmp_path):
    """An object that has opened a file keeps none of its state, and the warning names the file."""

    def act(self, _):
        self.stream = self.stream or io.StringIO()
        self.lines += 1

    train(tmp_path, Holder(act, lines=0, stream=None), until=8)
    said = train(tmp_path, holder := Holder(act, lines=0, stream=None))
    assert holder.lines == 12 and "Holder" in said and "stream" in said


def test_a_start_time_is_not_restored(tmp_path):
    """A limit on the wall clock counts from the start of the resumed job."""

    def act(self, _):
        self.began = self.began or time.time()

    train(tmp_path, Holder(act, began=None), until=8)
    between = time.time()
    train(tmp_path, holder := Holder(act, began=None))
    assert holder.began >= between


def test_a_replaced_alias_is_not_written_through(tmp_path):
    """An attribute that was the model's array and is now a copy leaves the weights alone."""

    def result(out, until):
        numpy.random.seed(0)
        model = Net()

        def act(self, iteration):
            if iteration == 2:
                self.best, self.live = self.best.copy(), self.best

        holder = Holder(act, best=model.layer.W.array, live=None)
        train(out, holder, model=model, until=until)
        assert holder.live is model.layer.W.array
        return holder.best.tolist(), holder.live.tolist()

    result(tmp_path / "cut", 8)
    assert result(tmp_path / "cut", None) == result(tmp_path / "whole", None)


def test_an_edited_argument_counts_beside_restored_state(tmp_path):
    """A pool keeps its items, and takes the size that the script now gives it."""

    def act(self, iteration):
        self.pool.put(iteration)

    train(tmp_path, Holder(act, pool=Pool(3)), until=8)
    train(tmp_path, holder := Holder(act, pool=Pool(99)))
    assert list(holder.pool.items) == list(range(4, 19))


def test_an_array_of_another_shape_takes_its_count_with_it(tmp_path):
    """If the script has resized a buffer, its object starts afresh, with a warning."""

    def act(self, iteration):
        self.buffer[self.count] = iteration
        self.count += 1

    train(tmp_path, Holder(act, count=0, buffer=numpy.zeros(20)), until=8)
    said = train(tmp_path, holder := Holder(act, count=0, buffer=numpy.zeros(30)))
    assert holder.count == 12 and "buffer" in said


def test_what_the_run_has_not_changed_is_not_written(tmp_path):
    """A frozen link, a validation set and a model's activations add nothing to a checkpoint."""
    model = Net(20_000)
    teacher, rows = chainer.links.Linear(1000, 1000), numpy.ones((1000, 1000), "f")
    train(tmp_path, Holder(lambda *_: None, teacher=teacher, rows=rows), model=model)
    weights = sum(each.array.nbytes for each in model.params())
    assert (tmp_path / "checkpoint-iter18.npz").stat().st_size < 1.3 * weights


@pytest.mark.parametrize("kind", ["SerialIterator", "MultiprocessIterator"])
def test_a_restored_setting_of_a_dataset_is_served(kind, tmp_path):
    """A setting of a dataset inside Chainer's wrappers is restored before anything is read."""

    def result(out, until):
        rows, seen = Rows(), []
        dataset = chainer.datasets.TransformDataset(rows, lambda x: x)
        options = {} if kind == "SerialIterator" else {"n_processes": 1}
        iterator = getattr(chainer_ext, kind)(dataset, 4, seed=0, **options)

        def grow(trainer):
            rows.scale = 2 if trainer.updater.iteration == 3 else rows.scale

        trainer = build(out, grow, iterator=iterator, until=until)
        trainer.updater.converter = lambda batch, _: seen.append(numpy.stack(batch)) or seen[-1]
        run(trainer)
        return numpy.array(seen[-12:]).tolist()

    result(tmp_path / "cut", 8)
    assert result(tmp_path / "cut", None) == result(tmp_path / "whole", None)


def test_a_second_call_of_run_goes_back_but_keeps_an_assignment(tmp_path):
    """What came after the checkpoint is undone, but not what the user has assigned since."""
    holder = Holder(lambda self, iteration: self.seen.append(iteration), seen=[], patience=1)
    trainer = build(tmp_path, holder, model=(model := Net()), until=8)
    run(trainer)
    holder.patience, model.beta = 5, 0.5
    run(trainer)
    assert (holder.seen, holder.patience, model.beta) == (list(range(1, 19)), 5, 0.5)


def test_an_edited_rate_counts_at_once_under_a_schedule(tmp_path):
    """Under `allow_edits`, a rate that a schedule has halved is half of the script's new rate."""
    for rate, until in (0.1, 8), (0.01, None):
        optimizer = chainer.optimizers.SGD(rate)
        shift = training.extensions.ExponentialShift("lr", 0.5)
        shift.trigger = training.triggers.ManualScheduleTrigger(2, "iteration")
        train(tmp_path, shift, optimizer=optimizer, until=until, allow_edits=True)
    assert optimizer.lr == pytest.approx(0.005)


def test_a_resume_needs_little_more_memory_than_the_run(tmp_path):
    """A resume does not hold the checkpoint in memory beside the model."""

    def peak(until):
        model = Net()
        del model.layer
        with model.init_scope():
            model.layer = chainer.Sequential(
                chainer.links.Linear(3, 200), *[chainer.links.Linear(200, 200) for _ in range(20)]
            )
        trainer = build(tmp_path, model=model, optimizer=chainer.optimizers.Adam(), until=until)
        tracemalloc.start()
        try:
            run(trainer)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    first = peak(7)
    assert peak(8) < 1.25 * first


def doubled(batch, device):
    return numpy.stack(batch) * 2


SWAPS = {
    "converter": lambda updater: setattr(updater, "converter", doubled),
    "activation": lambda updater: setattr(updater.get_optimizer("main").target, "activation", abs),
    "dataset": lambda updater: setattr(updater.get_iterator("main"), "dataset", ROWS * 2),
    "iterator": lambda updater: updater._iterators.update(main=chainer_ext.SerialIterator(ROWS, 4)),
    "hook": lambda updater: updater.get_optimizer("main").add_hook(lambda _: None, "mine"),
}


@pytest.mark.parametrize("cause", SWAPS)
def test_a_swap_that_cannot_be_saved_is_made_again(cause, tmp_path):
    """After a swap only `extra` is restored, and one warning in each job names the swap."""

    def act(self, iteration):
        self.calls += 1
        declared["calls"] += 1
        if not self.swapped_at and iteration >= 3:
            self.swapped_at = iteration
            SWAPS[cause](trainer.updater)

    for until in (14, None):
        holder, declared = Holder(act, calls=0, swapped_at=None), {"calls": 0}
        trainer = build(tmp_path, holder, until=until, extra={"declared": declared})
        said = run(trainer)
        assert said.count("restores no attributes") == 1 and cause in said
    assert (holder.swapped_at, holder.calls, declared["calls"]) == (13, 6, 18)


def test_a_checkpoint_from_before_a_swap_restores_attributes(tmp_path):
    """A swap counts only for the checkpoints that follow it."""

    def act(self, iteration):
        self.calls += 1
        if iteration == 7:
            SWAPS["converter"](trainer.updater)

    for until in (8, None):
        trainer = build(tmp_path, holder := Holder(act, calls=0), until=until)
        run(trainer)
    assert holder.calls == 18


class Lazy(Rows):
    """It opens its file at the first read."""

    stream = None

    def get_example(self, i):
        self.stream = self.stream or io.StringIO()
        return ROWS[i]


class Cached(Rows):
    """It keeps 2 MB for each example that it has read."""

    def get_example(self, i):
        vars(self).setdefault("cache", {}).setdefault(int(i), numpy.ones(500_000, "f"))
        return ROWS[i]


@pytest.mark.parametrize("kind", [Lazy, Cached])
def test_a_datasets_file_or_cache_costs_no_other_state(kind, tmp_path):
    """Only that dataset starts afresh, and its cache is not written."""
    for until in (8, None):
        holder = Holder(lambda self, iteration: self.seen.append(iteration), seen=[])
        iterator = chainer_ext.SerialIterator(kind(), 4, seed=0)
        said = train(tmp_path, holder, iterator=iterator, until=until)
    assert holder.seen == list(range(1, 19)) and bool(said) == (kind is Cached)
    assert (tmp_path / "checkpoint-iter18.npz").stat().st_size < 10**6


def test_one_changed_value_in_large_data_is_restored(tmp_path):
    """One number in 32 MB counts as a change, and so does one in a list of 30,000 records."""

    def act(self, iteration):
        if iteration == 2:
            self.table[1234, 567] = self.records[-7]["label"] = 1

    for until in (8, None):
        records = [{"label": 0} for _ in range(30_000)]
        holder = Holder(act, table=numpy.zeros((2000, 4000), "f"), records=records)
        assert not train(tmp_path, holder, until=until)
    assert holder.table.sum() == holder.table[1234, 567] == records[-7]["label"] == 1


def test_a_stop_trigger_finds_a_reported_variable(tmp_path):
    """What was reported as a Variable is one again when the resumed run asks its stop trigger."""

    class Reporting(Net):
        def forward(self, x):
            chainer.report({"loss": (loss := super().forward(x))}, self)
            return loss

    def stop(trainer):
        if "main/loss" in trainer.observation:
            losses[trainer.updater.iteration].add(trainer.observation["main/loss"].array.tobytes())
        return trainer.updater.iteration == 18

    losses = collections.defaultdict(set)
    for until in (8, None):
        trainer = build(tmp_path, model=Reporting(), until=until)
        trainer.stop_trigger = stop
        run(trainer)
    assert [len(each) for each in losses.values()] == [1] * 18


def test_the_graph_of_a_trial_pass_is_not_kept(tmp_path):
    """What a forward pass before the training has left in the model is soon freed."""
    model, alive = Net(), []
    model(ROWS)
    node = weakref.ref(model.output.creator_node)
    train(tmp_path, lambda _: alive.append(node() is not None), model=model)
    assert not any(alive)


def test_what_a_forward_pass_makes_anew_is_no_swap(tmp_path):
    """A link that keeps a function node and a distribution has its other attributes restored."""

    class Keeping(Net):
        def forward(self, x):
            self.node = chainer.functions.activation.relu.ReLU()
            self.posterior = chainer.distributions.Normal(x, x)
            self.beta += 1
            return super().forward(self.node.apply((x,))[0]) * 1e-3

    for until in (8, None):
        assert not train(tmp_path, model=(model := Keeping()), until=until)
    assert model.beta == 19


Phase = enum.Enum("Phase", "WARM COLD")
Pair = collections.namedtuple("Pair", "left right")


def plain_values():
    return [
        (True, None, 2**70, float("inf"), 1j, "é", b"\0", numpy.float16(0.1), numpy.str_("x")),
        Pair(frozenset({1}), {(1, 2): [pathlib.Path("a")]}),
        collections.OrderedDict(b=Phase.COLD, a=collections.Counter("aab")),
        numpy.zeros((0, 3), "f"),
        numpy.array(2, "u1"),
        numpy.arange(6000.0).reshape(2, -1).T.copy(),
        numpy.ones(2, [("a", "i2"), ("b", "f4")]),
    ]


def test_every_kind_of_plain_data_that_the_run_makes_comes_back(tmp_path):
    def act(self, iteration):
        if iteration == 1:
            self.values = plain_values()
            self.generators = random.Random(0), numpy.random.default_rng(0)
            self.ring = [self.values]
            self.ring.append(self.ring)
        self.draws = [generator.random() for generator in self.generators]

    train(tmp_path / "whole", whole := Holder(act))
    for until in (8, 14, None):
        holder = Holder(act)
        assert not train(tmp_path / "cut", holder, until=until)
    assert_same(holder.values, plain_values())
    assert holder.ring[0] is holder.values and holder.ring[1] is holder.ring
    assert holder.draws == whole.draws


class Timer(training.Extension):
    began, calls = None, 0

    def __call__(self, trainer):
        self.began = self.began or time.perf_counter()
        self.calls += 1


def test_a_reading_of_perf_counter_is_not_restored(tmp_path):
    train(tmp_path, Timer(), until=8)
    timer = Timer()
    assert "clock" in train(tmp_path, timer)
    assert timer.calls == 12


class Curriculum(training.Extension):
    trigger = 1, "epoch"

    def __call__(self, trainer):
        scaled = ROWS * (1 + trainer.updater.epoch)
        trainer.updater.get_iterator("main").dataset = scaled


class InitializedCurriculum(Curriculum):
    def initialize(self, trainer):
        self(trainer)

    def __call__(self, trainer):
        self.stage = trainer.updater.epoch
        super().__call__(trainer)


@pytest.mark.parametrize("kind", [Curriculum, InitializedCurriculum])
def test_a_curriculum_that_assigns_the_dataset_gets_no_warning(kind, tmp_path):
    assert not train(tmp_path, kind(), until=8)
    said = train(tmp_path, kind())
    # Without an initializer the resumed run begins on the script's dataset, as under Chainer.
    assert "departs" in said and "attributes" not in said if kind is Curriculum else not said


def test_a_dataset_with_many_changes_in_place_starts_afresh_and_is_named(tmp_path):
    def run_once(until):
        dataset = Rows()
        dataset.table = numpy.zeros(5_000_000, "f")

        def relabel(_):
            dataset.table[0] = dataset.scale = 2

        iterator = chainer_ext.SerialIterator(dataset, 4, seed=0)
        return train(tmp_path, relabel, iterator=iterator, until=until)

    run_once(8)
    assert "table has too many changes" in run_once(None)


def test_a_setting_of_an_epoch_dataset_is_restored(tmp_path):
    class Staged(chainer_ext.EpochDataset):
        level = 1

        def __len__(self):
            return len(ROWS)

        def get_example(self, i):
            return ROWS[i] / self.level

    for until in (8, None):
        dataset = Staged(seed=0)
        raise_level = Holder(
            lambda self, _: setattr(self.data, "level", self.data.level + 1), data=dataset
        )
        iterator = chainer_ext.SerialIterator(dataset, 4, seed=0)
        assert not train(tmp_path, raise_level, iterator=iterator, until=until)
    assert dataset.level == 19


def test_a_copy_that_has_stopped_sharing_the_weights_is_not_loaded_into_them(tmp_path):
    def result(out, until):
        numpy.random.seed(0)
        model = Net()

        def act(self, _):
            for mean, now in zip(self.mean.params(), model.params()):
                mean.array = 0.5 * (mean.array + now.array)

        train(out, holder := Holder(act, mean=model.copy("share")), model=model, until=until)
        return holder.mean.layer.W.array.tolist(), model.layer.W.array.tolist()

    result(tmp_path / "cut", 8)
    assert result(tmp_path / "cut", None) == result(tmp_path / "whole", None)


class Keeping(training.StandardUpdater):
    """It holds all that format 3 could save of an updater. The fixtures are of its runs."""

    def __init__(self, iterator, optimizer):
        super().__init__(iterator, optimizer)
        self.copies = {"average": optimizer.target.copy("copy")}
        self.best, self.rate, self.losses, self.noise = None, 1.0, [], random.Random(0)

    def update_core(self):
        super().update_core()
        model = self.get_optimizer("main").target
        self.rate *= 0.9
        self.losses.append(self.noise.random())
        self.best = model.copy("copy") if self.iteration == 2 else self.best
        for mean, now in zip(self.copies["average"].params(), model.params()):
            mean.array += self.rate * (now.array - mean.array)


class Recurrent(chainer.Chain):
    def __init__(self):
        super().__init__()
        with self.init_scope():
            self.cell = chainer.links.LSTM(3, 2)

    def forward(self, x):
        loss = chainer.functions.mean((self.cell(x) - 1) ** 2)
        self.cell.set_state(*(chainer.Variable(x.array) for x in (self.cell.c, self.cell.h)))
        return loss


def keeping_run(out, until=None):
    """Returns its warnings, the updater, and all the numbers that it has ended with."""
    numpy.random.seed(0)
    optimizer = chainer.optimizers.SGD(0.1).setup(Recurrent())
    updater = Keeping(chainer_ext.SerialIterator(ROWS, 4, seed=0), optimizer)
    trainer = training.Trainer(updater, (18, "iteration"), out=str(out))
    extra = {"state": {"calls": 0}, "seen": [], "sums": numpy.zeros(2)}

    def count(_):
        extra["state"]["calls"] += 1
        extra["seen"].append(updater.iteration)
        extra["sums"] += updater.iteration
        if updater.iteration == until:
            raise Stop

    trainer.extend(count)
    trainer.extend(chainer_ext.Checkpoint((6, "iteration"), extra=extra))
    said = run(trainer)
    links = optimizer.target, updater.copies["average"], updater.best
    numbers = [updater.rate, updater.losses, extra["state"]["calls"], extra["seen"], extra["sums"]]
    numbers += [x.array for link in links for _, x in sorted(link.namedparams())]
    return said, updater, numpy.concatenate([numpy.ravel(each) for each in numbers])


@pytest.mark.parametrize("fixture", ["checkpoint_3_attributes", "checkpoint_4"])
def test_a_stored_run_resumes_with_all_that_it_holds_and_then_once_more(fixture, tmp_path):
    folder = shutil.copytree(FIXTURES / fixture, tmp_path / "out")
    assert not keeping_run(folder, until=14)[0]
    said, _, found = keeping_run(folder)
    assert not said
    numpy.testing.assert_allclose(found, keeping_run(tmp_path / "whole")[2], atol=1e-6)


def test_load_weights_reaches_the_links_that_an_updater_holds(tmp_path):
    _, updater, _ = keeping_run(tmp_path)
    for name, held in ("copies/average", updater.copies["average"]), ("best", updater.best):
        chainer_ext.load_weights(tmp_path, link := Recurrent(), name=f"updater/{name}")
        assert_same(link.cell.upward.W.array, held.cell.upward.W.array)
    chainer_ext.load_weights(FIXTURES / "checkpoint_3_attributes", link, name="updater/best")


def test_loading_weights_needs_little_more_memory_than_chainers_load(tmp_path):
    def peak(load):
        tracemalloc.start()
        try:
            load()
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    model = Net(100_000)
    train(tmp_path, model=model, optimizer=chainer.optimizers.Adam(), until=7)
    path = tmp_path / "checkpoint-iter6.npz"
    chainers = peak(lambda: chainer.serializers.load_npz(path, model, "updater/model:main/"))
    assert peak(lambda: chainer_ext.load_weights(tmp_path, model)) < 1.25 * chainers


@pytest.mark.gpu
def test_arrays_on_a_gpu_resume_there(device, tmp_path):
    cupy = chainer.backends.cuda.cupy

    def act(self, iteration):
        with cupy.cuda.Device(device):
            self.total += iteration
            self.pool.append(cupy.full(5000 if iteration == 1 else 2, iteration))
            self.link.b.array += 1
            self.state = chainer.Variable(self.state.array + 1)

    for until in (8, None):
        with cupy.cuda.Device(device):
            link = chainer.links.Linear(2, 2).to_device(device)
            total, state = cupy.zeros(3), chainer.Variable(cupy.zeros(2))
        holder = Holder(act, total=total, pool=[], link=link, state=state)
        assert not train(tmp_path, holder, until=until)
    assert holder.total is total and total.get().tolist() == [171] * 3
    assert [int(each[0]) for each in holder.pool] == list(range(1, 19))
    assert link.b.array.get().tolist() == holder.state.array.get().tolist() == [18, 18]
    assert {each.device.id for each in [*holder.pool, holder.state.array]} == {device}
