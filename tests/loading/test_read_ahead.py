"""Reading packs ahead changes nothing but the speed."""

import functools
import tracemalloc
from unittest import mock

import chainer
import numpy
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import Serial, assert_same, load, save

import chainer_ext
from chainer_ext import concat_examples, pack
from chainer_ext.loading import _read_ahead

ROWS = [(numpy.arange(i % 7, dtype="i4") + i, numpy.full((i % 3, 2), i, "f"), i) for i in range(60)]
WHOLE = pack(iter(ROWS), seed=0)
JOINED = chainer.datasets.ConcatenatedDataset(
    *(pack(iter(ROWS[i : i + 20]), seed=0) for i in (0, 20, 40))
)
ACTIONS = ["next"] * 9 + [
    "reset",
    "start_shuffle",
    "stop_shuffle",
    "skip",
    "save",
    "load",
    "resize",
]


@settings(max_examples=120)
@given(
    dataset=st.sampled_from([WHOLE, JOINED]),
    padding=st.sampled_from([None, -1, (0, 1, 2)]),
    last_batch=st.sampled_from(["wrap", "short", "drop"]),
    shard=st.sampled_from([None, None, (0, 2), (1, 2)]),
    block_bytes=st.sampled_from([1500, 1 << 18]),
    actions=st.lists(st.sampled_from(ACTIONS), min_size=25, max_size=60),
)
def test_the_batches_are_those_of_a_list(dataset, padding, last_batch, shard, block_bytes, actions):
    converter = None if padding is None else functools.partial(concat_examples, padding=padding)
    options = {"seed": 0, "converter": converter, "last_batch": last_batch, "shard": shard}
    pair = [Serial(each, 3, **options) for each in (dataset, ROWS)]
    snapshot = save(pair[0])
    with mock.patch.multiple(_read_ahead, _BLOCK_BYTES=block_bytes, _FEWEST_BATCHES=4):
        for action in actions:
            if action == "next":
                found, expected = (iterator.next() for iterator in pair)
                assert_same(concat_examples(found, padding=9), concat_examples(expected, padding=9))
                for array in found.arrays[:2] if converter else [row[0] for row in found]:
                    array[...] = -7  # It must never be served.
            elif action == "save":
                snapshot = save(pair[0])
            else:
                for iterator in pair:
                    act(iterator, action, snapshot)


def act(iterator, action, snapshot):
    if action == "load":
        load(snapshot, iterator)
    elif action == "skip":
        iterator.skip(2)
    elif action == "resize":
        iterator.batch_size = iterator.batch_size % 5 + 1
    else:
        getattr(iterator, action)()


def test_an_epoch_of_short_rows_takes_two_selections():
    with mock.patch.object(_read_ahead, "select", wraps=_read_ahead.select) as select:
        assert len(list(Serial(JOINED, 3, repeat=False))) == 20
    assert select.call_count == 2


def test_a_few_long_rows_do_not_blow_up_a_block_of_short_ones():
    rows = pack((numpy.ones(1 if i % 1000 else 256, "i4") for i in range(50_000)), seed=0)
    iterator = Serial(rows, 8, converter=functools.partial(concat_examples, padding=0))
    tracemalloc.start()
    try:
        iterator.next()
        iterator.next()
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 30e6  # All the rows, padded, would take 50 MB.


@pytest.mark.parametrize("converter", [None, chainer_ext.concat_examples])
def test_a_fault_in_a_fast_path_is_raised_and_not_taken_for_bad_data(converter, monkeypatch):
    packed = chainer_ext.pack([1, 2, 3], n_processes=0)
    monkeypatch.delattr("chainer_ext.data.packed._format.Field.stack")
    with pytest.raises(AttributeError, match="stack"):
        chainer_ext.SerialIterator(packed, 2, converter=converter).next()
