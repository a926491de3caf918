"""The ranks together serve exactly the stream of one process."""

import io
import random

import numpy
import pytest
from chainer.serializers import NpzDeserializer
from hypothesis import given, settings
from hypothesis import strategies as st
from support import KINDS, Serial, load, run_script, save, take

import chainer_ext


class Augmented(chainer_ext.EpochDataset):
    def __init__(self, size):
        super().__init__(seed=0)
        self.size = size

    def __len__(self):
        return self.size

    def get_example(self, i):
        own = self.rng(i).random(), chainer_ext.current_rng().random()
        return int(i), self.elapsed_epochs, *own

    def __getitem__(self, i):
        return *super().__getitem__(i), numpy.random.rand(), random.random()


class Hooked(Augmented):
    def on_epoch_end(self):
        self.level = numpy.random.rand()

    def get_example(self, i):
        return *super().get_example(i), getattr(self, "level", None)


def options_for(sampler, size, batch_size, last_batch):
    lengths = numpy.arange(size) * 7 % 5 + 1
    plain = {
        "batch_size": min(batch_size, size) if last_batch == "drop" else batch_size,
        "last_batch": last_batch,
    }
    return {
        "none": lambda: plain,
        "buffer": lambda: {**plain, "order_sampler": chainer_ext.BufferShuffleOrderSampler(3)},
        "weights": lambda: {
            **plain,
            "order_sampler": chainer_ext.WeightedOrderSampler(lengths, size + 2),
        },
        "fixed": lambda: {"batch_sampler": numpy.array_split(range(size), min(batch_size, size))},
        "lengths": lambda: {
            "batch_sampler": chainer_ext.LengthBatchSampler(lengths, 5 * batch_size)
        },
    }[sampler]()


moves = st.sampled_from(
    ["next"] * 5 + ["start_shuffle", "stop_shuffle", "reset", "skip"]
) | st.integers(1, 5)


@pytest.mark.parametrize(
    ("kind", "examples"), [("serial", 300), ("multiprocess", 25), ("multithread", 40)]
)
@pytest.mark.slow
def test_the_rule(kind, examples):
    @settings(max_examples=examples)
    @given(
        st.sampled_from([Augmented, Hooked]),
        st.sampled_from(["none", "buffer", "weights", "fixed", "lengths"]),
        st.integers(1, 14),
        st.integers(1, 6),
        st.sampled_from(["wrap", "short", "drop"]),
        st.sampled_from([True, True, False]),
        st.lists(moves, min_size=10, max_size=20),
    )
    def check(dataset, sampler, size, batch_size, last_batch, repeat, moves):
        def build(kind, **extra):
            options = options_for(sampler, size, batch_size, last_batch)
            return kind(dataset(size), repeat=repeat, shuffle=False, seed=5, **options, **extra)

        def rows(iterator):
            batch = next(iterator, None)  # Threads do not seed the last two draws.
            return batch and [row[: -2 if kind == "multithread" else None] for row in batch]

        one, ranks = build(Serial), [build(KINDS[kind], shard=(r, 3)) for r in range(3)]
        for move in moves:
            if move == "next":
                epoch = one.epoch
                assert list(map(rows, ranks)) == [rows(one) for _ in ranks]
                if repeat or not epoch:
                    assert {rank.is_new_epoch for rank in ranks} == {one.epoch > epoch}
            elif move == "skip":
                for _ in ranks * 2:
                    next(one, None)
                for rank in ranks:
                    rank.skip(2)
            elif isinstance(move, int):
                snapshot = dict(numpy.load(io.BytesIO(save(ranks[move % len(ranks)]))))
                ranks = [build(KINDS[kind], shard=(r, move)) for r in range(move)]
                for rank in ranks:
                    NpzDeserializer(snapshot).load(rank)
            else:
                for iterator in (one, *ranks):
                    getattr(iterator, move)()
            assert {rank.epoch_detail for rank in ranks} == {one.epoch_detail}

    check()


def test_another_batch_size_resumes_with_the_unserved_examples():
    ranks = [Serial(range(30), 2, False, seed=0, shard=(r, 3)) for r in range(3)]
    served = [i for rank in ranks for batch in take(rank, 2) for i in batch]
    for r in range(2):
        resumed = load(save(ranks[2]), Serial(range(30), 7, False, seed=1, shard=(r, 2)))
        served += [i for batch in resumed for i in batch]
    assert sorted(served) == list(range(30))


def test_the_launchers_rank_keys_nothing(tmp_path):
    script = """
        import numpy, chainer, chainer_ext
        view = chainer_ext.BootstrapDataset(range(50), range(50), 4, 4, 2)
        dataset = chainer.datasets.TransformDataset(view, lambda item: (item, numpy.random.rand()))
        print(chainer_ext.SerialIterator(dataset, 1, seed=0, shard=(1, 2)).next())
        print(view.out_of_bag())
    """
    runs = [run_script(tmp_path, script, env={"PMI_RANK": rank}) for rank in "03"]
    assert runs[0].stdout == runs[1].stdout


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shard": (2, 2)}, "rank of shard"),
        ({"shard": (0, 0)}, "size of shard"),
        ({"shard": 2}, "shard must be"),
        ({"seed": None}, "shard.*seed"),
        ({"on_error": "skip"}, "on_error.*replace"),
    ],
)
def test_bad_arguments(make, options, message):
    with pytest.raises(ValueError, match=message):
        make(range(4), 1, **{"shard": (0, 2), "seed": 0, **options})
