"""What ordinary runs do, with Chainer itself as the judge. See harness.py."""

import collections
import copy
import random
import time

import chainer
import chainer.functions as F
import chainer.links as L
import harness
import numpy
import pytest
from chainer import datasets, training
from chainer.training import extensions, triggers
from harness import BATCH, Examples, Net, Updater, features, labels, make_trainer, pairs, weights

table = harness.Table()


# Runs: Chainer's own parts


@table.run()
def classifier_with_a_log(Iterator):
    """A classifier with dropout and batch normalization is evaluated and logged."""
    data = datasets.TupleDataset(features(), labels())
    net = chainer.Sequential(L.Linear(None, 8), L.BatchNormalization(8), F.dropout, L.Linear(3))
    model = L.Classifier(net)
    trainer = make_trainer(Iterator, model=model, optimizer=chainer.optimizers.Adam(), dataset=data)
    trainer.extend(extensions.Evaluator(Iterator(data, BATCH, False, shuffle=False), model))
    report = extensions.LogReport()
    trainer.extend(report)
    return trainer, lambda: [(row["main/loss"], row["validation/main/loss"]) for row in report.log]


@table.run()
def stepped_rate_and_hooks(Iterator):
    """The rate drops at two epochs, under weight decay and clipping."""
    trainer = make_trainer(Iterator)
    optimizer = trainer.updater.get_optimizer("main")
    optimizer.add_hook(chainer.optimizer_hooks.WeightDecay(0.01))
    optimizer.add_hook(chainer.optimizer_hooks.GradientClipping(1))
    drops = triggers.ManualScheduleTrigger([3, 6], "epoch")
    trainer.extend(extensions.ExponentialShift("lr", 0.1), trigger=drops)
    return trainer, lambda: optimizer.lr


# Runs: updaters


@table.run()
def adversarial_pair(Iterator):
    """Two optimizers train a generator and a critic on noise from numpy.random."""

    class Adversarial(Updater):
        def update_core(self):
            critic = self.get_optimizer("critic").target
            real, _ = self.next_arrays()
            fake = self.model(numpy.random.randn(BATCH, 2).astype("f"))
            self.descend(F.mean(F.softplus(critic(fake)) + F.softplus(-critic(real))), "critic")
            if self.iteration % 2:
                self.descend(F.mean(F.softplus(-critic(fake))))

    links = {"main": L.Linear(2, 3), "critic": L.Linear(3, 1)}
    optimizers = {name: chainer.optimizers.Adam(0.01).setup(link) for name, link in links.items()}
    updater = Adversarial(Iterator(pairs(), BATCH), optimizers)
    return training.Trainer(updater, (harness.ITERATIONS, "iteration")), lambda: None


@table.run()
def equilibrium_term(Iterator):
    """The updater steers a weight k by the loss, as BEGAN does."""

    class Balancing(Updater):
        def setup(self):
            self.k = 0

        def update_core(self):
            loss = self.descend((1 + self.k) * self.model(*self.next_arrays()))
            self.k = float(numpy.clip(self.k + 0.01 * loss, 0, 1))

    trainer = make_trainer(Iterator, Balancing)
    return trainer, lambda: trainer.updater.k


@table.run()
def progressive_stages(Iterator):
    """The updater counts the examples that it has seen, and derives a stage from them."""

    class Growing(Updater):
        def setup(self):
            self.seen = 0

        def update_core(self):
            self.stage = self.seen / 50
            x, t = self.next_arrays()
            x[:, int(self.stage) + 1 :] = 0
            self.descend(self.model(x, t))
            self.seen += len(x)

    trainer = make_trainer(Iterator, Growing)
    return trainer, lambda: trainer.updater.stage


@table.run()
def pool_in_an_array(Iterator):
    """A counter fills an array of earlier inputs, which are replayed as in CycleGAN."""

    class Replaying(Updater):
        def setup(self):
            self.count, self.pool = 0, numpy.zeros((5, BATCH, 3), "f")

        def update_core(self):
            x, t = self.next_arrays()
            self.pool[self.count % 5] = x
            self.count += 1
            old = self.pool[numpy.random.randint(min(self.count, 5))]
            self.descend(self.model(x, t) + self.model(old, numpy.zeros_like(t)))

    trainer = make_trainer(Iterator, Replaying)
    return trainer, lambda: trainer.updater.pool


@table.run()
def pool_in_a_list(Iterator):
    """A list grows to five earlier batches, and then swaps one for each new batch."""

    class Swapping(Updater):
        def setup(self):
            self.count, self.pool = 0, []

        def update_core(self):
            arrays = self.next_arrays()
            if self.count < 5:
                self.count += 1
                self.pool.append(arrays)
            else:
                k = random.randrange(5)
                arrays, self.pool[k] = self.pool[k], arrays
            self.descend(self.model(*arrays))

    trainer = make_trainer(Iterator, Swapping)
    return trainer, lambda: trainer.updater.pool


@table.run()
def moving_average_of_weights(Iterator):
    """The updater keeps a smoothed copy of the model, which has no optimizer."""

    class Smoothing(Updater):
        def setup(self):
            self.smooth = self.model.copy("copy")

        def update_core(self):
            super().update_core()
            for smooth, param in zip(self.smooth.params(), self.model.params()):
                smooth.array += 0.1 * (param.array - smooth.array)

    trainer = make_trainer(Iterator, Smoothing)
    return trainer, lambda: weights(trainer.updater.smooth)


@table.run()
def summed_gradients(Iterator):
    """The updater sums the gradients of three batches for each step."""

    class Summing(Updater):
        def setup(self):
            self.calls = 0
            self.model.cleargrads()

        def update_core(self):
            self.calls += 1
            self.model(*self.next_arrays()).backward()
            if self.calls % 3 == 0:
                self.get_optimizer("main").update()
                self.model.cleargrads()

    return make_trainer(Iterator, Summing), lambda: None


# Runs: extensions and triggers


@table.run()
def annealed_weight_on_the_model(Iterator):
    """An extension raises the weight of a penalty, which is a plain attribute of the link."""

    class Penalized(Net):
        def __init__(self):
            super().__init__()
            self.beta = 0.0

        def forward(self, x, t):
            return super().forward(x, t) + self.beta * F.sum(self.layer.W**2)

    def anneal(trainer):
        model.beta = min(1.0, model.beta + 0.1)

    model = Penalized()
    trainer = make_trainer(Iterator, model=model)
    trainer.extend(anneal, trigger=(1, "epoch"))
    return trainer, lambda: model.beta


@table.run()
def best_model_saver(Iterator):
    """An extension writes the model whenever the loss is the lowest so far."""

    class SaveBest(training.Extension):
        def __init__(self):
            self.lowest = float("inf")

        def __call__(self, trainer):
            loss = float(trainer.observation["main/loss"].array)
            if loss < self.lowest:
                self.lowest = loss
                chainer.serializers.save_npz("best.npz", trainer.updater.model)

    trainer = make_trainer(Iterator)
    trainer.extend(SaveBest())
    return trainer, lambda: numpy.load("best.npz")["layer/W"]


@table.run()
def noise_fixed_by_the_first_call(Iterator):
    """An extension draws its noise in its first call, and writes samples of it each epoch."""

    class Preview(training.Extension):
        def __init__(self):
            self.calls = 0

        def __call__(self, trainer):
            if self.calls == 0:
                self.noise = numpy.random.randn(2, 3).astype("f")
            self.calls += 1
            samples = trainer.updater.model.layer(self.noise)
            numpy.save(f"sample{trainer.updater.epoch}.npy", samples.array)

    trainer = make_trainer(Iterator)
    trainer.extend(Preview(), trigger=(1, "epoch"))
    return trainer, lambda: [numpy.load(f"sample{k}.npy") for k in range(1, 9)]


@table.run()
def curriculum_on_the_dataset(Iterator):
    """An extension raises the dataset's level by one after each epoch."""

    class Curriculum(Examples):
        def get_example(self, i):
            return self.x[i], self.x[i, :1] * self.level

    def promote(trainer):
        dataset.level += 1

    dataset = Curriculum(level=1)
    trainer = make_trainer(Iterator, dataset=dataset)
    trainer.extend(promote, trigger=(1, "epoch"))
    return trainer, lambda: dataset.level


@table.run()
def time_limit_of_a_job(Iterator):
    """The stop trigger also ends the run an hour after the script's start."""

    class Limit:
        def __init__(self):
            self.start = time.time()

        def __call__(self, trainer):
            late = time.time() - self.start > 3600
            return late or trainer.updater.iteration >= harness.ITERATIONS

    return make_trainer(Iterator, stop=Limit()), lambda: None


@table.run(restorable=False)
def mean_loss_in_a_closure(Iterator):
    """A function sums the losses in variables of the script, for a mean at the end."""
    total, count = 0.0, 0

    def add_loss(trainer):
        nonlocal total, count
        total += float(trainer.observation["main/loss"].array)
        count += 1

    trainer = make_trainer(Iterator)
    trainer.extend(add_loss)
    return trainer, lambda: total / count


@table.run(restorable=False)
def log_opened_by_the_first_call(Iterator):
    """An extension counts its lines, and opens its file for the first of them."""

    class LossLog(training.Extension):
        def __init__(self):
            self.lines, self.file = 0, None

        def __call__(self, trainer):
            if self.lines == 0:
                self.file = open("iterations.txt", "a")  # noqa: SIM115
            self.lines += 1
            print(trainer.updater.iteration, file=self.file, flush=True)

    trainer = make_trainer(Iterator)
    trainer.extend(LossLog())
    return trainer, lambda: numpy.unique(numpy.loadtxt("iterations.txt"))


# Runs: after chainer-gan-lib, ChainerRL, ChainerCV and Chainer's examples


@table.run()
def average_of_weights_in_arrays(Iterator):
    """An extension sums the weights and counts them, as stochastic weight averaging does."""

    class Average(training.Extension):
        def __init__(self):
            self.sums, self.count = {}, 0

        def __call__(self, trainer):
            for name, param in trainer.updater.model.namedparams():
                self.sums[name] = self.sums.get(name, 0) + param.array
            self.count += 1

    trainer = make_trainer(Iterator)
    trainer.extend(average := Average(), trigger=(2, "iteration"))
    return trainer, lambda: [total / average.count for _, total in sorted(average.sums.items())]


@table.run()
def rate_cut_once(Iterator):
    """An extension cuts the rate after the first epoch, and keeps a flag."""

    class CutOnce(training.Extension):
        is_done = False

        def __call__(self, trainer):
            if not self.is_done and trainer.updater.epoch >= 1:
                trainer.updater.get_optimizer("main").lr *= 0.1
                self.is_done = True

    trainer = make_trainer(Iterator)
    trainer.extend(CutOnce())
    return trainer, lambda: trainer.updater.get_optimizer("main").lr


@table.run()
def plateau_over_a_window(Iterator):
    """A trigger fires when the last losses in its deque have not fallen, and then clears it."""

    class Plateau:
        def __init__(self):
            self.recent = collections.deque(maxlen=5)

        def __call__(self, trainer):
            self.recent.append(float(trainer.observation["main/loss"].array))
            fires = len(self.recent) == 5 and self.recent[-1] > min(self.recent)
            if fires:
                self.recent.clear()
            return fires

    trainer = make_trainer(Iterator)
    trainer.extend(extensions.ExponentialShift("lr", 0.5), trigger=Plateau())
    return trainer, lambda: trainer.updater.get_optimizer("main").lr


@table.run()
def stop_trigger_with_a_history(Iterator):
    """The stop trigger lists every iteration that it is asked about, and stops by their number."""

    class Patience:
        def __init__(self):
            self.asked = []

        def __call__(self, trainer):
            self.asked.append(trainer.updater.iteration)
            return len(self.asked) > harness.ITERATIONS

    trainer = make_trainer(Iterator, stop=Patience())
    return trainer, lambda: sorted(set(trainer.stop_trigger.asked))


@table.run()
def target_network(Iterator):
    """The updater bootstraps from a copy of the model, which it syncs now and then."""

    class Bootstrapping(Updater):
        def setup(self):
            self.target = copy.deepcopy(self.model)

        def update_core(self):
            x, t = self.next_arrays()
            self.descend(self.model(x, t + 0.1 * self.target.layer(x).array))
            if self.iteration % 5 == 4:
                self.target.copyparams(self.model)

    trainer = make_trainer(Iterator, Bootstrapping)
    return trainer, lambda: weights(trainer.updater.target)


class ReplayBuffer:
    def __init__(self):
        self.memory, self.rng = collections.deque(maxlen=7), random.Random(0)


@table.run()
def replay_buffer_of_transitions(Iterator):
    """An object of the script's keeps dicts in a deque, and samples with its own generator."""

    class Replaying(Updater):
        def setup(self):
            self.buffer = ReplayBuffer()

        def update_core(self):
            x, t = self.next_arrays()
            self.buffer.memory.append({"state": x, "reward": t, "is_last": self.is_new_epoch})
            chosen = self.buffer.rng.choice(self.buffer.memory)
            self.descend(self.model(chosen["state"], chosen["reward"]))

    trainer = make_trainer(Iterator, Replaying)
    return trainer, lambda: list(trainer.updater.buffer.memory)


@table.run()
def vector_of_a_power_iteration(Iterator):
    """A layer makes the vector of its spectral norm at its first call, in a plain attribute."""

    class Normalized(Net):
        u = None

        def forward(self, x, t):
            if self.u is None:
                self.u = numpy.random.randn(3).astype("f")
            self.u = 0.9 * self.u + 0.1 * self.layer.W.array[0]
            return super().forward(x * self.u, t)

    model = Normalized()
    return make_trainer(Iterator, model=model), lambda: model.u


@table.run()
def truncated_backpropagation(Iterator):
    """An LSTM carries its state from batch to batch, and the updater cuts the graph."""

    class Language(Net):
        def __init__(self):
            super().__init__()
            with self.init_scope():
                self.cell = L.LSTM(3, 3)

        def forward(self, x, t):
            return super().forward(self.cell(x), t)

    class Truncating(Updater):
        def update_core(self):
            loss = self.model(*self.next_arrays())
            self.descend(loss)
            loss.unchain_backward()

    return make_trainer(Iterator, Truncating, Language()), lambda: None


@table.run()
def best_three_models(Iterator):
    """An extension keeps copies of the three best models, with their losses."""

    class TopThree(training.Extension):
        def __init__(self):
            self.best = []

        def __call__(self, trainer):
            loss = float(trainer.observation["main/loss"].array)
            self.best.append((loss, trainer.updater.model.copy("copy")))
            self.best = sorted(self.best, key=lambda entry: entry[0])[:3]

    trainer = make_trainer(Iterator)
    trainer.extend(top := TopThree())
    return trainer, lambda: [(loss, weights(model)) for loss, model in top.best]


@table.run()
def pseudo_labels_in_a_tuple_dataset(Iterator):
    """An extension moves the targets towards the model's answers, in their array."""
    targets = features().sum(axis=1, keepdims=True)

    def relabel(trainer):
        targets[:] = 0.8 * targets + 0.2 * trainer.updater.model.layer(features()).array

    trainer = make_trainer(Iterator, dataset=datasets.TupleDataset(features(), targets))
    trainer.extend(relabel, trigger=(1, "epoch"))
    return trainer, lambda: targets


@table.run()
def dataset_that_grows(Iterator):
    """An extension lets the dataset show more of its examples after each epoch."""

    class Growing(Examples):
        def __len__(self):
            return self.size

        def get_example(self, i):
            return self.x[i], self.x[i, :1]

    def grow(trainer):
        dataset.size = min(dataset.size + BATCH, harness.SIZE)

    dataset = Growing(size=BATCH)
    trainer = make_trainer(Iterator, dataset=dataset)
    trainer.extend(grow, trigger=(3, "epoch"))
    return trainer, lambda: dataset.size


@table.run()
def layer_unfrozen_by_a_flag(Iterator):
    """An extension enables a frozen layer once, adds weight decay for it, and keeps a flag."""

    class Unfreeze(training.Extension):
        def __init__(self):
            self.is_frozen = True

        def __call__(self, trainer):
            if self.is_frozen and trainer.updater.epoch >= 2:
                self.is_frozen = False
                trainer.updater.model.enable_update()
                optimizer = trainer.updater.get_optimizer("main")
                optimizer.add_hook(chainer.optimizer_hooks.WeightDecay(0.1))

    trainer = make_trainer(Iterator)
    trainer.updater.model.layer.W.update_rule.enabled = False
    trainer.extend(Unfreeze())
    return trainer, lambda: None


@table.run(restorable=False)
def loss_function_swapped_by_a_flag(Iterator):
    """An extension gives the updater another loss function once, and keeps a flag."""

    class Switch(training.Extension):
        def __init__(self):
            self.has_switched = False

        def __call__(self, trainer):
            if not self.has_switched and trainer.updater.epoch >= 1:
                self.has_switched = True
                model = trainer.updater.model
                trainer.updater.loss_func = lambda x, t: 3 * model(x, t)

    trainer = make_trainer(Iterator)
    trainer.extend(Switch())
    return trainer, lambda: [trainer.updater.loss_func is not None]


# The tests


@pytest.mark.parametrize("pattern", table.runs, ids=str)
def test_run_resumes(pattern, tmp_path):
    """A resumed run ends as an uninterrupted one, or where it cannot, no worse than Chainer's."""
    harness.check_run_resumes(pattern, tmp_path)
