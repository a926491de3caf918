"""Builds a folder, or decides that the one which is there holds the source's examples."""

from __future__ import annotations

import errno
import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Union

from chainer_ext.data.packed import PackedDataset, _format
from chainer_ext.data.packed._format import Contents, Origin, Record, Version
from chainer_ext.systems import locked, replace
from chainer_ext.tools.pack._comparison import Comparison, Difference
from chainer_ext.tools.pack._folder_packer import (
    FolderPacker,
    holds_no_pack,
    lock_path,
    remove_drafts,
)
from chainer_ext.tools.pack._indexed import IndexedCorpus
from chainer_ext.tools.pack._origins import sketches_differ
from chainer_ext.tools.pack._packer import Packer
from chainer_ext.tools.pack._streams import FileCorpus

Corpus = Union[IndexedCorpus, FileCorpus]


def build(corpus: Corpus, packer: Packer, seed: int, version: Version | None) -> PackedDataset:
    # Before the reading, so that a file which changes meanwhile counts as changed next time.
    origin = None if version is None else corpus.origin()
    skipped = corpus.pour(packer, seed, "pack")
    if not packer.length:
        raise ValueError("dataset is empty, so there is nothing to pack")
    return packer.finish(Record(seed, version, skipped, origin))


def build_new(corpus: Corpus, folder: Path, seed: int, version: Version | None) -> PackedDataset:
    """Refuses a folder that exists. If it fails, not even the folders above are left."""
    _refuse_existing(folder)
    made = [parent for parent in folder.parents if not parent.exists()]
    try:
        with _sole_writer(folder):
            _refuse_existing(folder)
            with FolderPacker(folder) as packer:
                return build(corpus, packer, seed, version)
    except BaseException:
        with suppress(OSError):
            for parent in made:
                parent.rmdir()
        raise


def _refuse_existing(folder: Path) -> None:
    if os.path.lexists(folder):
        message = (
            "pack does not overwrite; open it with PackedDataset(path), give exist_ok=True, or "
            "delete it"
        )
        raise FileExistsError(errno.EEXIST, message, str(folder))


def open_or_build(
    corpus: Corpus, folder: Path, seed: int, is_seed_given: bool, version: Version | None
) -> PackedDataset:
    contents = None
    with suppress(OSError, ValueError):  # If another job is replacing it, we wait for the lock.
        contents = _open_unless_outdated(folder, version)
    if contents is None:
        with _sole_writer(folder):
            contents = _open_unless_outdated(folder, version)
            if contents is None:
                with FolderPacker(folder) as packer:
                    return build(corpus, packer, seed, version)

    record = contents.record
    seed = seed if is_seed_given else record.seed
    if version is None:
        print(
            f"Reading the source again, to compare it with {folder}. pack(..., version=1) saves "
            "this time, if you raise the version whenever the data or its code changes.",
            file=sys.stderr,
        )
        _compare(corpus, contents, seed, folder, "delete it, give another path, or give version=")
        return PackedDataset._of(contents)
    origin = corpus.origin()
    if seed != record.seed or _has_changed(corpus, record.origin, origin):
        advice = f"raise the version, which is {version!r}, to pack it anew"
        _compare(corpus, contents, seed, folder, advice)
        with suppress(OSError):  # It may be read-only.
            _renew_origin(folder, record, origin)
    return PackedDataset._of(contents)


@contextmanager
def _sole_writer(folder: Path) -> Iterator[None]:
    folder.parent.mkdir(parents=True, exist_ok=True)
    with locked(lock_path(folder)) as is_locked:
        if is_locked:  # Without a lock, a draft may be that of a job which is running.
            remove_drafts(folder)
        yield


def _open_unless_outdated(folder: Path, version: Version | None) -> Contents | None:
    if not folder.exists() or (folder.is_dir() and holds_no_pack(folder)):
        return None
    description = _format.read_description(folder)
    if version is not None and version != description.get("version"):
        if not {"structure", "fields"} <= description.keys():
            raise ValueError(f"{folder} is no packed dataset, so pack does not replace it")
        return None
    contents = _format.open_folder(folder)
    return contents if version in (None, contents.record.version) else None


def _has_changed(corpus: Corpus, then: Origin | None, now: Origin | None) -> bool:
    if now is None:
        return False
    if then is None or then["name"] != now["name"]:
        return True
    if not (now["examples"] and sketches_differ(then["examples"], now["examples"])):
        return False
    # If two readings of the source differ, it has draws that we cannot seed. We trust `version`.
    again = corpus.origin()
    return again is not None and not sketches_differ(now["examples"], again["examples"])


def _compare(corpus: Corpus, contents: Contents, seed: int, folder: Path, advice: str) -> None:
    with tempfile.TemporaryDirectory(prefix="chainer_ext-") as scratch:
        comparison = Comparison(contents, Path(scratch))
        try:
            comparison.finish(corpus.pour(comparison, seed, "compare"))
        except Difference as difference:
            raise ValueError(
                f"{folder} was packed from other data: {difference}. Nothing was changed: {advice}"
            ) from None


def _renew_origin(folder: Path, record: Record, origin: Origin | None) -> None:
    """After files were only copied or touched, the next run need not read them again."""
    with _sole_writer(folder):
        description = _format.read_description(folder)
        if _format.record_in(description) == record:  # Or another job has replaced the folder.
            _format.write_description(folder / "0.part", {**description, "origin": origin})
            replace(folder / "0.part", folder / _format.DESCRIPTION)
