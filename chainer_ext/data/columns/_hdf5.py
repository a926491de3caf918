"""Sends h5py's objects, which cannot be pickled, to another process: it opens the file again."""

from __future__ import annotations

import os
import sys
from typing import Any

from chainer_ext.systems import system


def is_hdf5(value: object) -> bool:
    h5py = sys.modules.get("h5py")
    return h5py is not None and type(value) in (h5py.Dataset, h5py.Group, h5py.File)


def reduce_hdf5(value: Any) -> tuple[object, ...]:
    file = value.file
    file.flush()
    path = os.path.abspath(file.filename)
    if file.driver == "sec2":  # The system knows where it is now, should it have been moved.
        path = system.path_of(file.id.get_vfd_handle(), file.filename)
    if not os.path.isfile(path):
        raise TypeError(f"the HDF5 file {file.filename!r} is not on the disk")
    return _reopen, (type(file), path, None if type(value) is type(file) else value.name)


def _reopen(open_file: Any, path: str, key: str | None) -> Any:
    try:  # The trainer holds the file's lock.
        file = open_file(path, "r", locking=False)
    except OSError:  # The script has opened it in this process too, and HDF5 wants the same flags.
        file = open_file(path, "r")
    return file if key is None else file[key]
