"""Whatever is done to an iterator, it serves what an undisturbed serial one does."""

import copy
import multiprocessing
import warnings

import numpy
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule
from support import Multiprocess, Serial, load, save

import chainer_ext


class Augmented(chainer_ext.EpochDataset):
    def __len__(self):
        return 11

    def get_example(self, i):
        return i, self.elapsed_epochs, numpy.random.rand(), self.rng(i).random()


class Shifting(Augmented):
    shift = 0.0

    def on_epoch_end(self):
        super().on_epoch_end()
        self.shift = numpy.random.rand()

    def get_example(self, i):
        return *super().get_example(i), self.shift


class Machine(RuleBasedStateMachine):
    @initialize(
        dataset=st.sampled_from([Augmented, Augmented, Shifting]),
        shuffle=st.sampled_from([False, None]),
        sampler=st.sampled_from([None, chainer_ext.BufferShuffleOrderSampler(4)]),
        last_batch=st.sampled_from(["wrap", "short", "drop"]),
        repeat=st.sampled_from([True, True, False]),
    )
    def start(self, dataset, shuffle, sampler, last_batch, repeat):
        self.dataset = dataset
        self.options = {"order_sampler": sampler, "last_batch": last_batch, "repeat": repeat}
        options = {**self.options, "shuffle": shuffle, "seed": 3}
        self.model = Serial(dataset(seed=1), 3, **options)
        self.tested = Multiprocess(dataset(seed=1), 3, n_processes=2, n_prefetch=4, **options)

    @rule(count=st.integers(1, 6))
    def serve(self, count):
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "worker . was killed")
            for _ in range(count):
                assert next(self.tested, None) == next(self.model, None)

    @rule(method=st.sampled_from(["start_shuffle", "stop_shuffle", "reset"]))
    def call(self, method):
        getattr(self.model, method)()
        getattr(self.tested, method)()
        self.serve(1)

    @rule(size=st.integers(1, 11))
    def change_batch_size(self, size):
        self.model.batch_size = self.tested.batch_size = size

    @rule()
    def snapshot(self):
        save(self.tested)

    @rule()
    def go_on_with_a_copy(self):
        with self.tested as old:
            self.tested = copy.copy(old)

    @rule(workers=st.integers(0, 3), tasks=st.sampled_from([None, 2]))
    def restore(self, workers, tasks):
        kind, options = Serial, self.options
        if workers:
            kind = Multiprocess
            options = {**options, "n_processes": workers, "maxtasksperchild": tasks}
        with self.tested as old:
            self.tested = load(save(old), kind(self.dataset(), old.batch_size, **options))

    @rule(count=st.integers(1, 3))
    def kill_workers(self, count):
        for process in multiprocessing.active_children()[:count]:
            process.kill()
        self.serve(1)

    @invariant()
    def counters_agree(self):
        for name in ("epoch_detail", "previous_epoch_detail", "elapsed_epochs", "shuffling"):
            assert getattr(self.tested, name) == getattr(self.model, name)

    def teardown(self):
        if hasattr(self, "tested"):
            self.tested.finalize()


TestMachine = Machine.TestCase
TestMachine.settings = settings(max_examples=40, stateful_step_count=25)
