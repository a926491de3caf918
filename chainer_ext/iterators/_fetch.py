"""Reads the examples of a batch. The same code runs in the trainer's process and in workers."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import chainer
import numpy

from chainer_ext import _seeding
from chainer_ext.batching import concat_examples
from chainer_ext.batching._batch import ConvertedBatch
from chainer_ext.batching._structure import detach, leaves
from chainer_ext.batching._table import as_table
from chainer_ext.datasets._epoch import current_pass
from chainer_ext.iterators._cursor import Indices, Segment

_UNKNOWN = object()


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
        self._runs_user_code = not (self.table is not None or _is_stored(dataset))
        self._first: Any = _UNKNOWN
        self._refills: bool | None = None if self._runs_user_code else False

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
        elif not self._runs_user_code:
            batch = [self.dataset[index] for index in join(segments).tolist()]
        else:
            with _seeding.KeptGlobals():
                examples = self.examples(segments)
                try:
                    batch = list(examples if self._refills is False else map(self._guard, examples))
                finally:
                    examples.close()
        return self.convert(batch, segments) if convert else batch

    def examples(self, segments: list[Segment]) -> Any:
        """Yields the examples, having seeded the global generators. Close it when done."""
        for segment in segments:
            _seed("examples", segment)
            token = current_pass.set(segment.lap.passes)
            try:
                yield from self._read(segment.indices)
            finally:
                current_pass.reset(token)

    def _read(self, indices: Indices) -> Iterator[Any]:
        dataset = self.dataset
        index = None
        try:
            # Asked of the type: a wrapper's __getattr__ would offer that of the dataset inside.
            if hasattr(type(dataset), "__getitems__"):
                examples = dataset.__getitems__(indices.tolist())
                if len(examples) != len(indices):
                    raise ValueError(
                        f"__getitems__ returned {len(examples)} examples for {len(indices)} indices"
                    )
                yield from examples
            else:
                for index in indices.flat:  # NumPy integers, as stock passes.
                    yield dataset[index]
        except Exception as error:
            where = describe(indices) if index is None else f"index {index}"
            _raise_with_note(error, f"while loading {where} of {type(dataset).__name__}")

    def _guard(self, example: Any) -> Any:
        """Copies examples until the first two have shown whether the dataset refills a buffer."""
        if self._refills is None and self._first is _UNKNOWN:
            self._first = example
        elif self._refills is None:
            self._refills = _overlap(self._first, example)
            self._first = None
        return example if self._refills is False else detach(example)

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
    """Whether the examples lie ready in Python's own containers, so that no seeding is needed."""
    kind = type(dataset)
    if kind is chainer.datasets.SubDataset:
        return _is_stored(dataset._dataset)
    if kind is chainer.datasets.TupleDataset:
        return all(map(_is_stored, dataset._datasets))
    return kind in (list, tuple, range, numpy.ndarray)


def _overlap(first: Any, second: Any) -> bool:
    if first is second and isinstance(first, (list, dict)):
        return True
    return any(
        isinstance(a, numpy.ndarray) and isinstance(b, numpy.ndarray) and _same_start(a, b)
        for a, b in zip(leaves(first), leaves(second))
    )


def _same_start(a: Any, b: Any) -> bool:
    return bool(a.size) and a.ctypes.data == b.ctypes.data
