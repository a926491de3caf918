"""Reads the examples of a batch. The same code runs in the trainer's process and in workers."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Generator
from contextlib import closing, nullcontext
from typing import Any, NoReturn

import chainer
import numpy

from chainer_ext import _seeding
from chainer_ext.batching import concat_examples
from chainer_ext.batching._batch import ConvertedBatch
from chainer_ext.batching._table import as_table
from chainer_ext.datasets._bootstrap import BootstrapDataset, Validation
from chainer_ext.datasets._epoch import current_pass
from chainer_ext.iterators._cursor import Indices, Segment
from chainer_ext.iterators._refills import RefillGuard


class Fetcher:
    """Reads from a dataset, and runs the iterator's converter.

    Attributes:
        table: The dataset's arrays, if it is array-backed.
        only_stacks: Whether the converter is a plain ``concat_examples``.
    """

    def __init__(self, dataset: Any, converter: Callable[..., Any] | None) -> None:
        self.dataset = dataset
        self.converter = converter
        self.table = as_table(dataset)
        self.only_stacks = converter in (concat_examples, chainer.dataset.concat_examples)
        self._arguments = (None,) if converter is not None and _takes_device(converter) else ()
        self._is_stored = _is_stored(dataset)
        self._runs_user_code = type(dataset) not in (BootstrapDataset, Validation)
        self._guard = RefillGuard()

    def __reduce__(self) -> tuple[Any, ...]:
        return Fetcher, (self.dataset, self.converter)

    def load(self, segments: list[Segment], convert: bool) -> Any:
        """The batch, read in this process. The global generators are left as they were."""
        if self.table is not None:
            if convert and self.only_stacks:
                indices = join(segments)
                arrays = self.table.layout.join(self.table.gather(indices))
                return ConvertedBatch(arrays, len(indices))
            batch: Any = self.table.batch(join(segments))
        elif self._is_stored:
            dataset = self.dataset
            batch = [dataset[index] for index in join(segments).tolist()]
        else:
            kept = _seeding.KeptGlobals() if self._runs_user_code else nullcontext()
            with kept, closing(self.examples(segments)) as examples:
                batch = self._guard.collect(examples)
        return self.convert(batch, segments) if convert else batch

    def examples(self, segments: list[Segment]) -> Generator[Any, None, None]:
        """Yields the examples, having seeded the global generators. Close it when done."""
        dataset = self.dataset
        for segment in segments:
            if self._runs_user_code:
                _seed("examples", segment)
            token = current_pass.set(segment.lap.passes)
            index = None
            try:
                # Asked of the type: a wrapper's __getattr__ would offer that of the dataset inside.
                if hasattr(type(dataset), "__getitems__"):
                    yield from _read_at_once(dataset, segment.indices.tolist())
                else:
                    for index in segment.indices.flat:  # NumPy integers, as stock passes.
                        yield dataset[index]
            except Exception as error:
                where = describe(segment.indices) if index is None else f"index {index}"
                _raise_with_note(error, f"while loading {where} of {type(dataset).__name__}")
            finally:
                current_pass.reset(token)

    def convert(self, batch: list[Any], segments: list[Segment]) -> ConvertedBatch:
        assert self.converter is not None
        length = len(batch)
        token = current_pass.set(segments[0].lap.passes)
        try:
            if self.only_stacks:
                return ConvertedBatch(concat_examples(batch), length)
            with _seeding.KeptGlobals():
                _seed("converter", segments[0])
                return ConvertedBatch(self.converter(batch, *self._arguments), length)
        except Exception as error:
            _raise_with_note(error, f"while converting {describe(join(segments))}")
        finally:
            current_pass.reset(token)


def _read_at_once(dataset: Any, indices: list[int]) -> Any:
    count = len(indices)
    examples = dataset.__getitems__(indices)
    if len(examples) != count:
        raise ValueError(f"__getitems__ returned {len(examples)} examples for {count} indices")
    return examples


def join(segments: list[Segment]) -> Indices:
    if len(segments) == 1:
        return segments[0].indices
    return numpy.concatenate([segment.indices for segment in segments])


def describe(indices: Indices) -> str:
    more = f" and {len(indices) - 256} more" if len(indices) > 256 else ""
    return f"indices {indices[:256].tolist()}{more}"


def _seed(purpose: str, segment: Segment) -> None:
    lap = segment.lap
    key = lap.seed, _seeding.rank(), lap.passes, lap.attempt, segment.position
    _seeding.seed_globals(purpose, *key)


def _raise_with_note(error: Exception, note: str) -> NoReturn:
    if isinstance(error, StopIteration):  # It would pass for the end of the data.
        raise RuntimeError(f"StopIteration was raised {note}") from error
    vars(error)["__notes__"] = [*getattr(error, "__notes__", ()), note]
    raise error


def _takes_device(converter: Callable[..., Any]) -> bool:
    """Tells Chainer's ``converter(batch, device)`` from a function of the batch alone."""
    if isinstance(converter, chainer.dataset.Converter):
        return True
    try:
        others = list(inspect.signature(converter).parameters.values())[1:2]
    except ValueError:  # Some built-in functions have no signature.
        return False
    return any(
        other.kind in (other.POSITIONAL_ONLY, other.POSITIONAL_OR_KEYWORD)
        and (other.name == "device" or other.default is other.empty)
        for other in others
    )


def _is_stored(dataset: Any) -> bool:
    """Whether the examples lie ready in containers, so that no seeding is needed."""
    kind = type(dataset)
    if kind is chainer.datasets.SubDataset:
        return _is_stored(dataset._dataset)
    if kind is chainer.datasets.TupleDataset:
        return all(map(_is_stored, dataset._datasets))
    return kind in (list, tuple, range, numpy.ndarray)
