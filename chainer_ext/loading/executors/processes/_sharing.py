"""What a dataset may hold that several processes cannot share. Each works, or is loud."""

from __future__ import annotations

import functools
import io
import logging
import os
import socket
import sys
from contextlib import suppress
from typing import Any

import chainer

from chainer_ext import messages
from chainer_ext.data.batches import is_gpu_array
from chainer_ext.data.epochs import is_indexable
from chainer_ext.loading import HeldObjects
from chainer_ext.systems import system
from chainer_ext.user_code import inspection

#: The identity of a file and the offset in it, by descriptor.
Offsets = dict[int, tuple[tuple[int, int], int]]


def objection(dataset: object, held_objects: HeldObjects, n_workers: int) -> Exception | None:
    """Why so many workers cannot read this dataset, if they cannot."""
    if chainer.backends.cuda.available and inspection.find(dataset, is_gpu_array, is_indexable):
        return TypeError(
            "dataset holds CuPy arrays, which worker processes cannot use: "
            "SerialIterator gathers them on the GPU"
        )
    if held_objects.streams and n_workers > 1:
        return ValueError(
            f"{held_objects.streams[0]} is a generator or an iterator, so each worker would serve "
            "the same values from it: read it once with chainer_ext.pack(), or make it a list"
        )
    return None


def close_sockets(held_objects: HeldObjects) -> None:
    """Workers would get each other's replies. A client now connects again, or raises."""
    for connection in held_objects.sockets:
        with suppress(OSError):  # It was closed already.
            # Not `close`, which waits for the files that were made from it.
            socket.close(connection.detach())


def separate_files(held_objects: HeldObjects, at_fork: Offsets) -> None:
    """Gives a forked worker its own offset in each file, or it would get another's bytes.

    `at_fork` has the offsets in the trainer, which may have read on since.
    """
    held = _by_descriptor([*held_objects.files, *_logs()])
    for descriptor, (identity, offset) in system.file_offsets().items():
        if descriptor in at_fork and at_fork[descriptor][0] == identity:
            offset = at_fork[descriptor][1]
        file = held.get(descriptor)
        if isinstance(file, io.TextIOWrapper) and file.writable():
            # Text is written one line after another, so writing keeps the shared offset.
            raw: Any = getattr(file.buffer, "raw", file.buffer)
            raw.write = functools.partial(os.write, os.dup(descriptor))
        try:
            system.reopen(descriptor, offset)
        except OSError as error:
            name = getattr(file, "name", f"descriptor {descriptor}")
            problem = f"workers would share one offset in the file {name}, since {error}"
            if file is not None:
                raise OSError(f"{problem}: open it in worker_init") from error
            if os.fstat(descriptor).st_nlink:
                messages.warn(f"{problem}: open it in worker_init, if the dataset reads it")


def _logs() -> list[Any]:
    loggers = [logging.root, *logging.root.manager.loggerDict.values()]
    handlers = [handler for logger in loggers for handler in getattr(logger, "handlers", ())]
    return [sys.stdout, sys.stderr, *(getattr(handler, "stream", None) for handler in handlers)]


def _by_descriptor(files: list[Any]) -> dict[int, Any]:
    found: dict[int, Any] = {}
    for file in files:
        with suppress(Exception):  # It is closed, or no file at all.
            if not isinstance(found.get(file.fileno()), io.TextIOWrapper):
                found[file.fileno()] = file
    return found
