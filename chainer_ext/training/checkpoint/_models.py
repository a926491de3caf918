"""The state of links and optimizers that Chainer's snapshot leaves out."""

from __future__ import annotations

from collections.abc import Callable, Container, Mapping
from typing import Any

import chainer
import chainer.link_hooks
import numpy
from chainer.serializers import npz

from chainer_ext.protocols import Serializer
from chainer_ext.training.checkpoint._format import CheckpointData
from chainer_ext.training.checkpoint._inventory import Inventory
from chainer_ext.training.checkpoint._serializers import Entries, Renamed


def all_links(inventory: Inventory, others: Mapping[str, object]) -> dict[str, Any]:
    """Every link of the optimizers and among the `others`, once, by the key it is saved under."""
    optimizers = inventory.actual_optimizers
    roots = {f"updater/model:{name}": optimizer.target for name, optimizer in optimizers.items()}
    roots.update({key: x for key, x in others.items() if isinstance(x, chainer.Link)})
    found: dict[int, tuple[str, Any]] = {}
    for key, root in roots.items():
        for path, link in root.namedlinks():
            found.setdefault(id(link), (key + path.rstrip("/"), link))
    return dict(found.values())


def signature(inventory: Inventory) -> dict[str, str | None]:
    """None stands for a parameter that has no shape yet."""
    found: dict[str, str | None] = {}
    for name, optimizer in inventory.actual_optimizers.items():
        found[f"optimizer {name}"] = type(optimizer).__name__
        for path, p in optimizer.target.namedparams():
            found[name + path] = None if p.array is None else f"{p.dtype}{list(p.shape)}"
    return found


def other_model(inventory: Inventory, data: CheckpointData) -> str | None:
    """How the saved model differs from this one, if it does."""
    theirs, ours = data.header["model"], signature(inventory)
    for key, link in all_links(inventory, {}).items():
        if any(hook.use_gamma for hook in _waiting_hooks(link)):  # It makes that parameter later.
            gamma = f"{key.removeprefix('updater/model:')}/gamma"
            ours[gamma] = theirs.get(gamma, "missing")
    for key in {**theirs, **ours}:
        then, now = theirs.get(key, "missing"), ours.get(key, "missing")
        if then != now and (None not in (then, now) or "missing" in (then, now)):
            return f"{key} is {then} there, and {now} here"
    return None


def not_finite(inventory: Inventory) -> set[str]:
    """The weights and the persistent values that hold a NaN or an infinity."""
    found = set()
    for key, link in all_links(inventory, {}).items():
        for name in [*link._params, *link._persistent]:
            value = vars(link)[name]
            array = getattr(value, "array", value)
            if isinstance(array, float) or getattr(array, "dtype", numpy.dtype(int)).kind in "fc":
                device = chainer.backend.get_device_from_array(array)
                with chainer.using_device(device):
                    if not device.xp.isfinite(array).all():
                        found.add(f"{key}/{name}")
    return found


def has_diverged(data: CheckpointData, may_be_infinite: Container[str] | None) -> bool:
    """Whether a saved parameter holds a NaN, or an infinity that it may not. None allows any.

    A broken statistic, as of a batch normalization, does not count: training goes on without it.
    """
    for key in (f"updater/model:{path}" for path in data.header["model"]):
        array = data.arrays.get(key)
        if array is not None and array.dtype.kind == "f":
            is_allowed = may_be_infinite is None or key in may_be_infinite
            if numpy.isnan(array).any() if is_allowed else not numpy.isfinite(array).all():
                return True
    return False


def _waiting_hooks(link: Any) -> list[Any]:
    """Spectral normalization of a link without a size makes its vector at the first batch."""
    kind = chainer.link_hooks.SpectralNormalization
    return [x for x in link.local_link_hooks.values() if isinstance(x, kind) and not x._initialized]


def prepare_lazy_links(links: dict[str, Any], saved: Entries) -> None:
    for key, link in links.items():
        for hook in _waiting_hooks(link):
            if f"{key}/{hook.vector_name}" in saved:
                getattr(link, hook.weight_name).initialize(saved[f"{key}/{hook.weight_name}"].shape)
                with chainer.using_device(link.device):
                    hook._prepare_parameters(link)


def move_persistents(links: dict[str, Any]) -> None:
    """A value that was None, as in a batch normalization without a size, is loaded to the host."""
    for link in links.values():
        for name in link._persistent:
            if isinstance(value := vars(link)[name], numpy.ndarray):
                vars(link)[name] = link.device.send(value)


def misfit(
    link: Any, entries: Entries, is_ignored: Callable[[str], bool] = lambda key: False
) -> str | None:
    """Why a link cannot take these entries, if it cannot. So it is never loaded by half."""
    for path, each in link.namedlinks():
        for name in sorted([*each._params, *each._persistent]):
            key = f"{path}/{name}".lstrip("/")
            value = vars(each)[name]
            array = getattr(value, "array", value)
            if is_ignored(key):
                continue
            if key not in entries:
                return f"it lacks the link's {key}"
            if hasattr(array, "shape"):
                shape, dtype = _form(entries[key])
                if array.shape != shape and not dtype.hasobject:
                    return f"{key} has shape {shape} there, and {array.shape} here"
    return None


def _form(array: Any) -> tuple[tuple[int, ...], Any]:
    """Lets the caller drop an array that it has read from a file, before it reads the next."""
    return array.shape, array.dtype


def load_link(link: Any, entries: Entries, is_ignored: Callable[[str], bool] | None = None) -> None:
    """Also fills what Chainer's own load misses in a link that has no size yet."""
    links = {path.rstrip("/"): each for path, each in link.namedlinks()}
    prepare_lazy_links(links, Renamed(entries, {f"/{key}": key for key in entries}))
    link.serialize(npz.NpzDeserializer(entries, ignore_names=is_ignored))
    move_persistents(links)


def prepare_rules(inventory: Inventory, saved: Entries) -> None:
    """Makes the state of each update rule that has a saved one, from the real parameter.

    Chainer's loader would pass a dummy with one axis, and a rule may decide by the shape, as BERT's
    does to exempt biases from weight decay.
    """
    with_state = {key.rpartition("/")[0] for key in saved if not key.endswith("/t")}
    for path, parameter, rule in inventory.rules():
        if rule.state is not None or f"updater/optimizer:{path}" not in with_state:
            continue
        if parameter.array is None:
            parameter.initialize(saved[f"updater/model:{path}"].shape)
        with chainer.using_device(parameter.device):
            if rule._use_fp32_update and parameter.dtype == numpy.float16:
                parameter = chainer.Variable(parameter.array.astype("f"))
            rule._state = {}
            rule.init_state(parameter)


def save(inventory: Inventory, summing: set[str], serializer: Serializer) -> dict[str, object]:
    """Returns entries for the header. The optimizers in `summing` have gradients under way."""
    for path, _, rule in inventory.rules():
        if (master := getattr(rule, "_fp32_param", None)) is not None:
            serializer(f"chainer_ext/fp32/{path}", master.array)
    gradients = []  # The optimizers whose gradients matter: they are saved, or there are none.
    for name, optimizer in inventory.actual_optimizers.items():
        parameters = optimizer.target.namedparams(False)
        held = {path: p.grad for path, p in parameters if p.grad is not None}
        if name in summing or not held:
            gradients.append(name)
            for path, gradient in held.items():
                serializer(f"chainer_ext/gradients/{name}{path}", gradient)
    return {"model": signature(inventory), "gradients": gradients}


def restore_optimizers(inventory: Inventory, data: CheckpointData) -> None:
    for path, parameter, rule in inventory.rules():
        if (master := data.arrays.get(f"chainer_ext/fp32/{path}")) is not None:
            rule._fp32_param = chainer.Variable(parameter.device.send(master))
    for name, optimizer in inventory.optimizers.items():
        if name in data.header.get("gradients", ()):
            optimizer.target.cleargrads()
            for path, parameter in optimizer.target.namedparams():
                if (gradient := data.arrays.get(f"chainer_ext/gradients/{name}{path}")) is not None:
                    parameter.grad = parameter.device.send(gradient)
        if hasattr(optimizer, "is_changed"):  # Or ChainerMN spends a batch on copying the weights.
            optimizer.is_changed(optimizer.target)
