"""Sampling in proportion to weights."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import chainer
import numpy
from numpy.typing import ArrayLike

from chainer_ext import checks, messages
from chainer_ext.data.columns import Labels
from chainer_ext.iterators.ordering._samplers import SizedSampler
from chainer_ext.protocols import Array, Indices, Serializer
from chainer_ext.serializing import is_loading


class WeightedOrderSampler(SizedSampler, chainer.iterators.OrderSampler):  # type: ignore[misc]
    """An ``order_sampler`` that draws each epoch's examples in proportion to their weights.

    Args:
        weights: A number from 0 up, or a boolean, for each example.
        epoch_size: How many examples an epoch draws. By default, as many as there are weights.
        replacement: Whether an epoch may draw an example more than once.
    """

    setting_names = ("weights", "epoch_size", "replacement")
    _VALUES = "weights"
    #: Tells an iterator that the weights may have changed, without its reading them all.
    _assignments = 0

    def __init__(
        self, weights: ArrayLike, epoch_size: int | None = None, *, replacement: bool = True
    ) -> None:
        self._weights = checks.weights("weights", weights)
        size = len(self._weights) if epoch_size is None else epoch_size
        self.epoch_size = checks.whole("epoch_size", size, 1, checks.MAX_EPOCH)
        self.replacement = replacement
        self._check(self._weights)

    @classmethod
    def balanced(
        cls,
        labels: ArrayLike,
        shares: Mapping[Any, float] | None = None,
        epoch_size: int | None = None,
    ) -> WeightedOrderSampler:
        """A sampler that gives each label an equal share of an epoch, or that in `shares`."""
        found = Labels("labels", labels)
        names, groups = found.names, found.numbers()
        weights = 1 / numpy.bincount(groups)
        if shares is not None:
            if odd := set(names.tolist()) ^ set(shares):
                raise ValueError(
                    f"shares must have the same keys as there are labels, but "
                    f"{messages.brief(odd)} occur in only one of them"
                )
            weights *= checks.weights("shares", [shares[name] for name in names.tolist()])
        return cls(weights[groups], epoch_size)

    @property
    def weights(self) -> Array:
        """Assigned weights act from the next batch, and an edit in place from the next epoch."""
        return self._weights

    @weights.setter
    def weights(self, values: ArrayLike) -> None:
        self._weights = self._check(checks.weights("weights", values))
        self._assignments += 1

    def _check(self, weights: Array) -> Array:
        if len(weights) != len(self._weights):
            raise ValueError(f"weights has {len(weights)} entries, not {len(self._weights)}")
        if not self.replacement and (count := numpy.count_nonzero(weights)) < self.epoch_size:
            raise ValueError(
                f"epoch_size={self.epoch_size} cannot be drawn without replacement from "
                f"{count} weights above 0"
            )
        return weights

    def __call__(self, current_order: Indices, current_position: int) -> Indices:
        # Checked again, as they may have been edited in place.
        shares = self._check(checks.weights("weights", self._weights))
        shares /= shares.max()
        if not self.replacement:
            # Each example arrives after an exponential wait, at a rate of its weight.
            waits = numpy.log(numpy.random.standard_exponential(len(shares)))
            with numpy.errstate(divide="ignore"):
                waits -= numpy.log(shares, out=shares)
            return numpy.argsort(waits)[: self.epoch_size]
        bounds = numpy.cumsum(shares, out=shares)
        bounds /= bounds[-1]
        points = numpy.random.random_sample(self.epoch_size)
        points.sort()  # A search in order stays in the processor's cache.
        order = numpy.searchsorted(bounds, points, "right")
        numpy.random.shuffle(order)
        return order

    def serialize(self, serializer: Serializer) -> None:
        if not is_loading(serializer):
            serializer("weights", self._weights.copy())
            return
        if (saved := serializer("weights", None)) is not None:
            self.weights = saved
