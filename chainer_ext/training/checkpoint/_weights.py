"""Gets a model's weights out of a checkpoint."""

from __future__ import annotations

import errno
import os
from pathlib import Path
from typing import Any

import chainer
from chainer.serializers import npz

from chainer_ext import messages
from chainer_ext.training.checkpoint import _format, _models
from chainer_ext.training.checkpoint._folder import CheckpointFolder
from chainer_ext.training.checkpoint._format import CheckpointData
from chainer_ext.training.checkpoint._serializers import Entries

_MODELS = "updater/model:"
_SHOWN = 20


def load_weights(
    source: str | os.PathLike[str], link: Any, *, best: bool = False, name: str = "main"
) -> None:
    """Fills a link from a checkpoint of any format. It needs no Trainer, dataset or GPU.

    Args:
        source: A checkpoint's file, or a run's folder, whose newest checkpoint is then taken.
        link: It gets the weights and the persistent values, on whichever device it is.
        best: Takes the checkpoint that the trigger ``best`` has saved last.
        name: The optimizer's name. It may go on into its model, as in ``"main/predictor"``.
            ``"extra/average"`` is a link that was saved as ``extra={"average": link}``.
    """
    if not isinstance(link, chainer.Link):
        raise TypeError(f"link must be a chainer.Link, not {messages.brief(link)}")
    path, data = _choose(Path(source), best)
    models = _by_name(data.arrays)
    name = name.strip("/")
    entries = _below(models, name)
    problem = _misfit(link, entries) if entries else "there is no link of that name"
    if problem:
        raise ValueError(f"cannot load name={name!r} from {path}: {problem}. {_advice(link, data)}")
    links = {path.rstrip("/"): each for path, each in link.namedlinks()}
    _models.prepare_lazy_links(links, {f"/{key}": array for key, array in entries.items()})
    link.serialize(npz.NpzDeserializer(entries))
    _models.move_persistents(links)


def _choose(source: Path, best: bool) -> tuple[Path, CheckpointData]:
    if source.is_dir():
        newest = CheckpointFolder(source, 0, 1, None).newest()
        if newest is None:
            raise FileNotFoundError(errno.ENOENT, "there is no checkpoint", str(source))
        path, data = source / str(newest[0]), newest[1]
    else:
        path, data = source, _read(source)
    if not best:
        return path, data
    iteration = data.header.get("best")
    if iteration is None:
        raise ValueError(
            f"the run in {source} has no best checkpoint: it needs a trigger that has fired, as in "
            'Checkpoint(best=MinValueTrigger("validation/main/loss"))'
        )
    for each in _format.list_checkpoints(path.parent):
        if each.iteration == iteration:
            return path.with_name(str(each)), _read(path.with_name(str(each)))
    message = f"the best checkpoint, of iteration {iteration}, is missing"
    raise FileNotFoundError(errno.ENOENT, message, str(path.parent))


def _read(path: Path) -> CheckpointData:
    data = _format.read_checkpoint(path.read_bytes())
    if data is None:
        raise ValueError(
            f"{path} is damaged, or no checkpoint. For one of Chainer's snapshots, call "
            f'chainer.serializers.load_npz(file, link, "{_MODELS}main/")'
        )
    return data


def _by_name(arrays: Entries) -> Entries:
    """The entries that may be a link's, by their names as the user gives them."""
    found = {}
    for key, array in arrays.items():
        if key.startswith((_MODELS, "chainer_ext/")):
            found[key.removeprefix(_MODELS).removeprefix("chainer_ext/")] = array
    return found


def _below(entries: Entries, name: str) -> Entries:
    prefix = f"{name}/"
    return {key[len(prefix) :]: x for key, x in entries.items() if key.startswith(prefix)}


def _misfit(link: Any, entries: Entries) -> str | None:
    """It is checked beforehand, so that a link is never loaded by half."""
    for path, each in link.namedlinks():
        for name in sorted([*each._params, *each._persistent]):
            key = f"{path}/{name}".lstrip("/")
            value = vars(each)[name]
            array = getattr(value, "array", value)
            if key not in entries:
                return f"it lacks the link's {key}"
            saved = entries[key]
            if getattr(array, "shape", saved.shape) != saved.shape and not saved.dtype.hasobject:
                return f"{key} has shape {saved.shape} there, and {array.shape} here"
    return None


def _advice(link: Any, data: CheckpointData) -> str:
    def names(entries: Entries) -> list[str]:
        """Those of all links that hold these entries, the outermost first."""
        found = {key.rsplit("/", n + 1)[0] for key in entries for n in range(key.count("/"))}
        return sorted(found, key=lambda name: (name.count("/"), name))

    entries = _by_name(data.arrays)
    models = _by_name({key: x for key, x in data.arrays.items() if key.startswith(_MODELS)})
    fitting = [
        name
        for name in names(entries)
        if not name.startswith(("gradients/", "fp32/")) and not _misfit(link, _below(entries, name))
    ]
    advice = f"Its models are {', '.join(map(repr, names(models)[:_SHOWN]))}"
    if fitting:
        advice += f". This link fits {', '.join(map(repr, fitting[:_SHOWN]))}"
    return advice
