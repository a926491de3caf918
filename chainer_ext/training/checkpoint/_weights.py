"""Gets a model's weights out of a checkpoint, or out of one of Chainer's own files."""

from __future__ import annotations

import errno
import os
import zipfile
from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, Union

import chainer

from chainer_ext import messages
from chainer_ext.training.checkpoint import _format, _models
from chainer_ext.training.checkpoint._format import CheckpointData, FileEntries
from chainer_ext.training.checkpoint._listing import files_by_iteration
from chainer_ext.training.checkpoint._serializers import Entries, Renamed, below

#: What the keys of models begin with, in the snapshot of a trainer and in that of an updater.
_MODELS = ("updater/model:", "model:")
_OTHER_LINKS = "chainer_ext/"
_NO_SUCH_LINK = "there is no link of that name"
_SHOWN = 20

Name = Union[str, Callable[[str], bool]]


def load_weights(
    source: str | os.PathLike[str],
    link: Any,
    *,
    best: bool = False,
    name: str = "main",
    ignore_names: Name | Sequence[Name] | None = None,
) -> None:
    """Fills a link from a checkpoint of any format. It needs no Trainer, dataset or GPU.

    Args:
        source: A checkpoint's file, or a run's folder, whose newest checkpoint is then taken. Or a
            file of ``save_npz``, ``snapshot`` or ``snapshot_object``; a link there is ``"main"``.
        link: It gets the weights and the persistent values, on whichever device it is.
        best: Takes the checkpoint that the trigger ``best`` has saved last.
        name: The optimizer's name. It may go on into its model, as in ``"main/predictor"``.
            ``"extra/average"`` is a link that was saved as ``extra={"average": link}``, and
            ``"updater/average"`` one that the run has changed in ``updater.average``.
        ignore_names: What to leave as it is: a path within `link` such as ``"head"`` or
            ``"head/W"``, a function of a parameter's path, or a list of those.
    """
    if not isinstance(link, chainer.Link):
        raise TypeError(f"link must be a chainer.Link, not {messages.brief(link)}")
    is_ignored = _as_predicate(ignore_names)
    path, data = _choose(Path(source), best)
    with closing(data):
        models, others = _by_name(data.arrays)
        links = Renamed(data.arrays, {**others, **models})
        name = name.strip("/")
        entries = below(links, name)
        problem = _models.misfit(link, entries, is_ignored) if entries else _NO_SUCH_LINK
        if problem is None:
            _models.load_link(link, entries, is_ignored)
            return
        fitting = [
            x for x in _names(links) if not _models.misfit(link, below(links, x), is_ignored)
        ]
    advice = f"Its models are {_listed(_names(models))}"
    if fitting:
        advice += f". This link fits {_listed(fitting)}"
    raise ValueError(f"cannot load name={name!r} from {path}: {problem}. {advice}")


def _as_predicate(names: Name | Sequence[Name] | None) -> Callable[[str], bool]:
    rules: Any = names if isinstance(names, (list, tuple, set)) else [names] if names else []
    paths = tuple(f"{rule.strip('/')}/" for rule in rules if isinstance(rule, str))
    functions = [rule for rule in rules if not isinstance(rule, str)]
    if not all(map(callable, functions)):
        raise TypeError(f"ignore_names must hold paths or functions, not {messages.brief(names)}")
    return lambda key: f"{key}/".startswith(paths) or any(each(key) for each in functions)


def _choose(source: Path, best: bool) -> tuple[Path, CheckpointData]:
    path, data = _newest(source) if source.is_dir() else (source, _read(source))
    if not best:
        return path, data
    data.close()
    iteration = data.header.get("best")
    if iteration is None:
        raise ValueError(
            f"the run in {source} has no best checkpoint: it needs a trigger that has fired, as in "
            'Checkpoint(best=MinValueTrigger("validation/main/loss"))'
        )
    files = files_by_iteration(path.parent)
    if iteration not in files:
        message = f"the best checkpoint, of iteration {iteration}, is missing"
        raise FileNotFoundError(errno.ENOENT, message, str(path.parent))
    return files[iteration], _read(files[iteration])


def _newest(folder: Path) -> tuple[Path, CheckpointData]:
    paths = list(files_by_iteration(folder).values())
    for path in reversed(paths):
        if data := _format.read_checkpoint(path):
            return path, data
        messages.warn(f"the checkpoint {path} is damaged, and is passed over")
    if paths:
        raise ValueError(f"every checkpoint in {folder} is damaged")
    raise FileNotFoundError(errno.ENOENT, "there is no checkpoint", str(folder))


def _read(path: Path) -> CheckpointData:
    """One of Chainer's own files has an empty header."""
    path.stat()  # A missing file is no damaged one.
    if _format.is_checkpoint(path):
        if data := _format.read_checkpoint(path):
            return data
    elif zipfile.is_zipfile(path) and not (entries := FileEntries(path)).is_damaged():
        entries.find_nones()
        return CheckpointData(entries, {})
    raise ValueError(f"{path} is damaged, or is neither a checkpoint nor a file of save_npz")


def _by_name(arrays: Entries) -> tuple[dict[str, str], dict[str, str]]:
    """The keys of the models' entries and of other links', by the names that the user gives."""
    models = {key.partition(":")[2]: key for key in arrays if key.startswith(_MODELS)}
    if not models:  # It is the file of one link.
        return {f"main/{key}": key for key in arrays}, {}
    no_links = tuple(_OTHER_LINKS + each for each in ("gradients/", "fp32/", "attributes"))
    others = [
        key for key in arrays if key.startswith(_OTHER_LINKS) and not key.startswith(no_links)
    ]
    return models, {key.removeprefix(_OTHER_LINKS): key for key in others}


def _names(keys: Any) -> list[str]:
    """Those of all links that hold these entries, the outermost first."""
    found = {key.rsplit("/", n + 1)[0] for key in keys for n in range(key.count("/"))}
    return sorted(found, key=lambda name: (name.count("/"), name))


def _listed(names: list[str]) -> str:
    return ", ".join(map(repr, names[:_SHOWN]))
