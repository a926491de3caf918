"""Writes api.md from the signatures and docstrings: python docs/make_api.py."""

import inspect
import re
import textwrap
from pathlib import Path

import chainer

import chainer_ext

INTRODUCTION = """# API reference

Every name is imported from `chainer_ext`, as is `__version__`, and anything else is private.
Each of the three iterator classes is a subclass of Chainer's, and has the members that are listed
under the first. Two also have ESPnet's names, `ToggleableShufflingSerialIterator` and
`ToggleableShufflingMultiprocessIterator`. `ToggleableShufflingMultithreadIterator` matches those.
"""
#: For each section its names, and for each name the members to show.
SECTIONS = {
    "Iterators": {
        "SerialIterator": "next epoch is_new_epoch epoch_detail start_shuffle stop_shuffle "
        "shuffling reset skip seed indices failed elapsed_epochs set_epoch batches_per_epoch",
        "MultiprocessIterator": "finalize",
        "MultithreadIterator": "finalize",
        "make_iterators": "",
        "current_rng": "",
    },
    "Samplers": {
        "LengthBatchSampler": "",
        "WeightedOrderSampler": "balanced weights",
        "BucketOrderSampler": "",
        "BlockShuffleOrderSampler": "",
        "BufferShuffleOrderSampler": "",
    },
    "Converters": {"concat_examples": "", "unwrap_batch": ""},
    "Datasets": {
        "pack": "",
        "PackedDataset": "lengths values",
        "BootstrapDataset": "indices out_of_bag",
        "EpochDataset": "elapsed_epochs rng prepare_epoch epoch_state on_epoch_end reset",
        "BatchedDataset": "rows batch_size steps_per_epoch",
    },
    "Checkpoints": {
        "Checkpoint": "",
        "LoopCheckpoint": "epochs batches report step iteration",
        "checkpoints": "",
        "load_weights": "",
    },
    "Extensions and triggers": {
        "Evaluator": "",
        "ShufflingEnabler": "",
        "EpochCounter": "",
        "LoaderReport": "",
        "ExponentialIntervalTrigger": "",
        "AnyTrigger": "",
    },
    "Tools": {"describe": "", "tune": "", "predict": ""},
}


class Default(str):
    """A default value, shown as it is written in the source."""

    __repr__ = str.__str__


def signature(function):
    def plain(parameter):
        default = parameter.default
        if default is chainer.dataset.concat_examples:
            default = Default("chainer.dataset.concat_examples")
        elif inspect.isfunction(default):
            default = Default(default.__name__)
        elif default is not parameter.empty:
            default = Default(re.sub(r"<Signals\.(\w+).*?>", r"signal.\1", repr(default)))
        return parameter.replace(annotation=parameter.empty, default=default)

    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([plain(each) for each in parameters if each.name != "self"]))


def markdown(thing):
    """A Google docstring, with each entry of its sections as an item of a list."""
    text = inspect.getdoc(thing).replace("``", "`")
    text = re.sub(r"\n {8}", " ", text)
    text = re.sub(r"^Args:\n", "", text, flags=re.M)
    text = re.sub(r"^(\w+:)\n", r"\1\n\n", text, flags=re.M)
    return re.sub(r"^ {4}(\w+):", r"- `\1`:", text, flags=re.M).replace(":\n\n    ", ": ")


def entry(name, members):
    thing = getattr(chainer_ext, name)
    call = name + signature(thing.__init__ if inspect.isclass(thing) else thing)
    lines = textwrap.fill(call.replace(", '", ",\0'"), 96, subsequent_indent="    ")
    yield f"### {name}\n\n```text\n{lines.replace(chr(0), ' ')}\n```\n\n{markdown(thing)}\n"
    for member in members.split():
        value = getattr(thing, member)
        arguments = signature(value) if callable(value) else ""
        yield f"#### {name}.{member}\n\n`{member}{arguments}`: {markdown(value)}\n"


def page():
    parts = [INTRODUCTION]
    for title, names in SECTIONS.items():
        parts += [f"## {title}\n", *(part for name in names for part in entry(name, names[name]))]
    return "\n".join(parts)


if __name__ == "__main__":
    Path(__file__).with_name("api.md").write_text(page(), "utf-8")
