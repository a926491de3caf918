"""An edit to the dataset between two passes is served in the second, whatever it has changed."""

import array
import collections
import datetime
import os
import socket
import types

import chainer
import numpy
import pytest
from chainer.datasets import SubDataset, TransformDataset
from support import Computed, Multiprocess, Multithread, Serial, posix_only

from chainer_ext.user_code.inspection import digest

SETTINGS = {"scale": 1}


def chain(length):
    last = first = types.SimpleNamespace(value=0, previous=None)
    for _ in range(length):
        last = types.SimpleNamespace(previous=last)
    return [last], lambda _: setattr(first, "value", 1)


def write(*place):
    def edit(value):
        for key in place[:-1]:
            value = value[key]
        value[place[-1]] = 7

    return edit


def replace_twice(make):
    def edit(holder):
        holder[0] = None  # The next object is likely to get the same address.
        holder[0] = make()

    return edit


def shared_by_all():
    vocabulary = {f"word{n}": n for n in range(50_000)}
    return [(n, vocabulary) for n in range(100_000)], lambda _: vocabulary.update(word9=0)


def uses_a_global(i):
    return SETTINGS["scale"]


TABLE = numpy.zeros((9, 4))
EDITS = {
    "large array": lambda: (numpy.zeros((1000, 4096), "f"), write((999, 777))),
    "column": lambda: (numpy.zeros((9, 4))[:, 1], write(3)),
    "array of objects": lambda: (numpy.array([[0], [0, 1]], object), write(1, 0)),
    "mask": lambda: (numpy.ma.zeros(3), lambda x: x.__setitem__(1, numpy.ma.masked)),
    "array.array": lambda: (array.array("i", [0, 1]), write(1)),
    "bytearray": lambda: (bytearray(3), write(1)),
    "records": lambda: ([{"label": 0} for _ in range(20_000)], write(-1, "label")),
    "deque": lambda: (collections.deque([0, 1]), write(0)),
    "key": lambda: (collections.Counter(a=1), lambda x: x.update(b=x.pop("a"))),
    "deep chain": lambda: chain(5000),
    "shared by all": shared_by_all,
    "range": lambda: ([range(3)], replace_twice(lambda: range(4))),
    "date": lambda: ([datetime.date(1, 1, 1)], replace_twice(lambda: datetime.date(2, 1, 1))),
    "view": lambda: ([TABLE[:, 0]], replace_twice(lambda: TABLE[:, 1])),
    "global": lambda: (uses_a_global, lambda _: SETTINGS.update(scale=SETTINGS["scale"] + 1)),
    "model": lambda: (chainer.links.Linear(2, 2), lambda link: link.W.array.fill(3)),
    "frame": lambda: (
        pytest.importorskip("pandas").DataFrame({"a": [0, 1], "b": ["x", "y"]}),
        lambda frame: frame.iloc.__setitem__((1, 0), 5),
    ),
    "tensor": lambda: (pytest.importorskip("torch").zeros(3), lambda x: x.numpy().fill(1)),
}


@pytest.mark.parametrize("name", EDITS)
def test_the_digest_changes_with_an_edit_and_only_then(name):
    value, edit = EDITS[name]()
    holder = types.SimpleNamespace(value=value)
    before = digest(holder, lambda _: True)
    assert before is not None and digest(holder, lambda _: True) == before
    edit(value)
    assert digest(holder, lambda _: True) != before


def test_one_value_in_a_large_array_reaches_the_workers(start_method):
    table = numpy.zeros((1000, 4096), "f")
    with Multiprocess(SubDataset(table, 0, 4), 4, False, False, 1, start_method=start_method) as it:
        assert not numpy.any(it.next())
        table[2, 777] = 1
        it.reset()
        assert it.next()[2][777] == 1


@posix_only
def test_workers_restart_only_for_an_edit_and_the_dataset_is_never_pickled():
    class Records(Computed):
        def __getstate__(self):
            raise AssertionError

    dataset = Records(2, lambda _: os.getpid())
    with Multiprocess(dataset, 2, n_processes=1, start_method="fork") as iterator:
        first = iterator.next()
        assert iterator.next() == iterator.next() == first
        dataset.note = "edited"
        assert iterator.next() != first


@posix_only
def test_workers_restart_if_no_digest_can_be_taken():
    nest = innermost = [0]
    for _ in range(100_000):
        nest = [nest]
    dataset = Computed(1, lambda _: innermost[0])
    dataset.nest = nest
    with Multiprocess(dataset, 1, n_processes=1, start_method="fork") as iterator:
        assert iterator.next() == [0]
        innermost[0] = 1
        assert iterator.next() == [1]


def test_threads_load_nothing_across_an_epochs_end():
    table = numpy.zeros((10, 9), "f")
    with Multithread(TransformDataset(table, lambda row: row[0]), 4, n_prefetch=3) as iterator:
        for epoch in range(1, 5):
            while iterator.epoch < epoch:
                assert set(iterator.next()) == {epoch - 1}
            sum(range(10**5))
            table[:, 0] = epoch


def test_an_edited_frame_is_served_also_in_the_first_pass():
    frame = pytest.importorskip("pandas").DataFrame({"a": [0, 0]})
    iterator = Serial(frame, 2)
    for value in (1, 2):
        frame["a"] = value
        assert numpy.ravel(iterator.next()).tolist() == [value, value]


@posix_only
def test_workers_keep_a_datagram_socket():
    ours, theirs = socket.socketpair(type=socket.SOCK_DGRAM)
    dataset = TransformDataset(range(2), lambda _: ours.send(b"1"))
    with ours, theirs, Multiprocess(dataset, 2, False, n_processes=2, start_method="fork") as each:
        assert each.next() == [1, 1]
