"""What workers cannot share works or is loud, and edits between epochs reach them."""

import multiprocessing
import socket

import numpy
import pytest
from chainer.datasets import TransformDataset, TupleDataset
from support import Computed, Multiprocess, Serial, flat, posix_only


def test_a_python_generator_is_refused_for_several_workers(start_method):
    records = (n for n in range(99))
    with pytest.raises((TypeError, ValueError), match=r"records.*pack"):
        Multiprocess(
            Computed(9, lambda i: next(records)), 2, n_processes=2, start_method=start_method
        )


@posix_only
def test_a_socket_is_closed_in_each_worker():
    client, server = socket.socketpair()
    with client, server:
        dataset = Computed(4, lambda i: client.send(b"?"))
        with Multiprocess(dataset, 2, n_processes=2, start_method="fork") as iterator:
            with pytest.raises(OSError):
                iterator.next()
        assert client.send(b"!") and server.recv(9) == b"!"


def test_a_dataset_that_queries_polars_does_not_hang():
    polars = pytest.importorskip("polars")
    frame = polars.DataFrame({"key": numpy.arange(4000) % 4}).sort("key")
    dataset = Computed(4, lambda i: len(frame.filter(polars.col("key") == int(i))))
    with Multiprocess(dataset, 4, n_processes=1) as iterator:
        assert iterator.next() == [1000] * 4


@posix_only
def test_workers_keep_every_line_of_a_new_log(tmp_path):
    with open(tmp_path / "log", "w+") as log:
        dataset = Computed(64, lambda i: print(i, file=log, flush=True))
        with Multiprocess(dataset, 4, False, n_processes=2, start_method="fork") as iterator:
            list(iterator)
    assert sorted(map(int, (tmp_path / "log").read_text().split())) == list(range(64))


def test_hdf5_columns_within_wrappers_reach_a_worker(start_method, tmp_path):
    h5py = pytest.importorskip("h5py")
    with h5py.File(tmp_path / "rows.h5", "w") as file:
        file["x"] = numpy.arange(4)
    with h5py.File(tmp_path / "rows.h5") as file:
        dataset = TransformDataset(TupleDataset(file["x"], file["x"]), sum)
        with Multiprocess(
            dataset, 4, shuffle=False, n_processes=1, start_method=start_method
        ) as iterator:
            assert iterator.next() == [0, 2, 4, 6]


class Crops:
    def __init__(self):
        self.size, self.labels = 8, numpy.zeros(8, int)

    def __len__(self):
        return 8

    def __getitem__(self, i):
        return self.size + int(self.labels[i])


def assert_edits_count(iterator):
    assert flat(iterator, 2) == [8] * 8
    iterator.dataset.size = 16
    assert flat(iterator, 2) == [16] * 8
    iterator.dataset.labels[3] = 1
    assert sorted(flat(iterator, 2)) == [16] * 7 + [17]
    iterator.next()
    iterator.dataset.labels[3] = 0
    iterator.reset()
    assert flat(iterator, 2) == [16] * 8


def test_an_edit_between_epochs_counts_in_every_class(make):
    assert_edits_count(make(Crops(), 4))


@pytest.mark.slow
def test_an_edit_between_epochs_counts_under_every_start_method(start_method):
    with Multiprocess(Crops(), 4, n_processes=1, start_method=start_method) as iterator:
        assert_edits_count(iterator)


def test_workers_stay_while_nothing_is_edited():
    with Multiprocess(Crops(), 4, n_processes=1) as iterator:
        iterator.next()
        workers = set(multiprocessing.active_children())
        assert flat(iterator, 9) == flat(Serial(Crops(), 4), 9)
        assert set(multiprocessing.active_children()) == workers


@pytest.mark.parametrize("make_row", [int, lambda n: numpy.full(2, n)])
def test_an_item_that_is_replaced_far_down_a_list_counts(make, make_row):
    rows = [make_row(0) for _ in range(9000)]
    iterator = make(rows, 4500, shuffle=False)
    flat(iterator, 2)
    rows[4400] = make_row(1)
    assert numpy.all(iterator.next()[4400] == 1)
