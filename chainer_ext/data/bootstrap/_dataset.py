"""Very large batches, gathered on demand from resampled rows."""

from __future__ import annotations

from typing import Any, Literal

import numpy
from numpy.typing import ArrayLike

from chainer_ext import checks
from chainer_ext.data.bootstrap._schemes import SCHEMES, Scheme, Sizes, WeightedReplacement
from chainer_ext.data.bootstrap._split import Split, Table, checked_rows
from chainer_ext.data.bootstrap._units import Groups, Units
from chainer_ext.data.columns import Labels
from chainer_ext.data.epochs import BatchedDataset, EpochDataset, Prepared
from chainer_ext.protocols import Example, Indices
from chainer_ext.user_code import calling, randomness
from chainer_ext.user_code.calling import Scope, call_user_code
from chainer_ext.user_code.inspection import nests


class BootstrapDataset(EpochDataset):
    """A view whose item i is ``(features, labels)`` of `virtual_batch_size` resampled rows.

    An item depends on the seed, the epoch, i and the MPI rank alone. Iterate with
    ``batch_size=1`` and ``unwrap_batch``.

    Args:
        features: A column, or a list, tuple or dict of columns. Items keep this shape. A column is
            an array, or a column or frame of pandas, Polars, Arrow, SciPy, h5py or zarr. A
            ``TupleDataset`` or a ``DictDataset`` is its columns.
        labels: Likewise, or None for items that are the features alone.
        n_virtual_batches: The length of the view.
        virtual_batch_size: The rows in an item, a multiple of `real_batch_size`.
        real_batch_size: The rows in a block.
        validation_size: How many rows to hold out for `validation`.
        seed: Fixes the held-out rows and every item.
        scheme: ``"blocks"``: each epoch cuts the permuted rows into blocks, and each item draws
            distinct ones. ``"partition"``: an epoch's items are disjoint. ``"replacement"``: rows
            are drawn with replacement. ``"moving"``: blocks are runs of consecutive rows, drawn
            with replacement, and the held-out rows are the tail.
        device: Where to move the arrays once, and gather. None leaves them where they are.
        strata: A label for each row. Each item, and the held-out rows, keep each label's share.
        groups: A label for each row. Groups are drawn, and held out, whole.
        weights: A number for each row. With ``"replacement"``, rows are drawn in proportion.
        validation_rows: The rows to hold out, or a mask of them, in place of `validation_size`.

    Attributes:
        validation: The held-out rows in batches of `virtual_batch_size`, or None if there are none.
    """

    _EPOCHS_KEPT = 1  # Each takes 8 bytes a row.
    _has_batches = True

    @checks.known_keywords
    def __init__(
        self,
        features: Any,
        labels: Any,
        n_virtual_batches: int,
        virtual_batch_size: int,
        real_batch_size: int,
        validation_size: int | None = 0,
        seed: int | None = 12345,
        *,
        scheme: Literal["blocks", "partition", "replacement", "moving"] = "blocks",
        device: Any = None,
        strata: ArrayLike | None = None,
        groups: ArrayLike | None = None,
        weights: ArrayLike | None = None,
        validation_rows: ArrayLike | None = None,
    ) -> None:
        self._sizes = sizes = Sizes(
            checks.whole("n_virtual_batches", n_virtual_batches, 1, checks.MAX_EPOCH),
            checks.whole("virtual_batch_size", virtual_batch_size, 1, 2**30),
            checks.whole("real_batch_size", real_batch_size),
        )
        self.n_virtual_batches, self.virtual_batch_size, self.real_batch_size = sizes
        if sizes.item % sizes.block:
            raise ValueError(
                f"virtual_batch_size={sizes.item} must be a multiple of "
                f"real_batch_size={sizes.block}"
            )
        given = {"strata": strata, "groups": groups, "weights": weights}
        names = {name for name in given if given[name] is not None}
        _check_combination(checks.one_of("scheme", scheme, list(SCHEMES)), names)
        self._table = table = Table(features, labels, device)
        per_row = {name: table.beside(name, given[name]) for name in names}  # type: ignore[arg-type]

        held = checks.whole("validation_size", 0 if validation_size is None else validation_size, 0)
        rows = None
        if validation_rows is not None:
            if held:
                raise ValueError("give validation_size or validation_rows, not both")
            rows = checked_rows("validation_rows", validation_rows, table.length)
            held = len(rows)
        elif scheme == "moving":
            rows = numpy.arange(max(table.length - held, 0), table.length)
        layers = Labels("strata", per_row["strata"]) if "strata" in names else None
        units = (
            Groups(Labels("groups", per_row["groups"]), layers)
            if "groups" in names
            else Units(table.length, layers)
        )
        self._split = split = Split(units, min(held, table.length), rows)
        super().__init__(seed=seed)

        self._scheme: Scheme
        if "weights" in names:
            checked = checks.weights("weights", per_row["weights"])
            self._scheme = WeightedReplacement(split, sizes, checked)
        else:
            self._scheme = SCHEMES[scheme][bool(names)](split, sizes)
        self._check_enough(held)
        if "weights" in names:
            self.indices(0)  # Refuses weights that leave nothing to draw.
        self.validation = Validation(table, split, sizes.item) if held else None

    def _check_enough(self, validation_size: int) -> None:
        split, (needed, reason) = self._split, self._scheme.needs()
        if split.n_training_rows < needed:
            raise ValueError(
                f"{split.units.length} rows less validation_size={validation_size} are too few "
                f"to train on: {reason} needs {needed}"
            )
        if self._sizes.n_items > 1 and self._scheme.has_one_draw():
            raise ValueError(
                f"every item would hold the same rows, as virtual_batch_size={self._sizes.item} "
                f"takes all the blocks of {split.n_training_rows} training rows. For resamples as "
                'large as the data, pass scheme="replacement"'
            )
        if (mean := split.n_training_rows / split.held_out.left.sum()) > self._sizes.item:
            raise ValueError(
                f"groups have {mean:.1f} rows on average, so virtual_batch_size={self._sizes.item} "
                "cannot hold one"
            )

    # The split holds the seed, so the validation view follows when a snapshot changes it.
    @property
    def seed(self) -> int:
        return self._split.seed

    @seed.setter
    def seed(self, value: int) -> None:
        self._split.seed = value

    def __len__(self) -> int:
        return self._sizes.n_items

    def __repr__(self) -> str:
        held = self._table.length - self._split.n_training_rows
        return (
            f"<{type(self).__name__}: {len(self):,} items of {self._sizes.item:,} rows, "
            f"from {self._split.n_training_rows:,} rows beside {held:,} that are held out>"
        )

    def get_example(self, index: int) -> Example:
        return self._table[self.indices(index)]

    def _stored_columns(self) -> list[Any]:
        """What a checkpoint knows this view by."""
        return [*nests.leaves(self._table.data), self._split.held_out.rows, list(self._sizes)]

    def prepare_epoch(self, epoch: int) -> Any:
        return self._scheme.prepare(randomness.bits("rows", self.seed, self._rank, epoch))

    def _prepare(self, epoch: int) -> Prepared:
        if type(self).prepare_epoch is BootstrapDataset.prepare_epoch:
            # It needs no global generator, so any thread may run it.
            return Prepared(self.prepare_epoch(epoch), randomness.HeldGenerators())
        return super()._prepare(epoch)

    def indices(self, index: int) -> Indices:
        """The row numbers of an item in the current epoch."""
        index = checks.position(index, self._sizes.n_items)
        return self._split.units.rows(self._scheme.draw(self.epoch_state, index, self.rng(index)))

    def out_of_bag(self, index: int | None = None, *, epoch: int | None = None) -> Indices:
        """The training rows that item `index` does not use, or that no item does, in order.

        Args:
            epoch: By default the current one. It must be given just after an iterator has ended
                an epoch, when it is unclear whether that epoch or the next is meant.
        """
        if epoch is None and self._has_just_ended_epoch and calling.current_epoch() is None:
            now = self.elapsed_epochs
            raise ValueError(
                f"an iterator has just ended epoch {now - 1}, so it is unclear which items are "
                f"meant: pass epoch={now - 1} for those that were served, or epoch={now} for the "
                "next"
            )
        if epoch is not None:
            elapsed = checks.whole("epoch", epoch, 0) - self._first_epoch
            return call_user_code(Scope("bag", (), elapsed, self._rank), self.out_of_bag, index)
        unused = numpy.ones(self._table.length, bool)
        unused[self._split.held_out.rows] = False
        for each in range(self._sizes.n_items) if index is None else [index]:
            unused[self.indices(each)] = False
        return numpy.flatnonzero(unused)


def _check_combination(scheme: str, names: set[str]) -> None:
    if scheme == "moving" and names:
        raise ValueError(f'scheme="moving" draws runs of rows, so it takes no {min(names)}')
    if "weights" in names and scheme != "replacement":
        raise ValueError(f'weights need scheme="replacement", not {scheme!r}')
    if names >= {"weights", "groups"}:
        raise ValueError("weights are for rows, so they cannot be given with groups")


class Validation(BatchedDataset):
    """The held-out rows of a `BootstrapDataset`, in ascending order."""

    def __init__(self, table: Table, split: Split, batch_size: int) -> None:
        self._table, self._split = table, split
        super().__init__(self.sample_number, batch_size, seed=0)

    @property
    def sample_number(self) -> int:
        return len(self._split.held_out.rows)  # With groups, it depends on the seed.

    @sample_number.setter
    def sample_number(self, value: int) -> None:
        if value != self.sample_number:
            raise ValueError("sample_number is the number of held-out rows")

    def get_example(self, index: int) -> Example:
        return self._table[self.indices(index)]

    def indices(self, index: int) -> Indices:
        """The row numbers of an item."""
        return self._split.held_out.rows[self.rows(index)].copy()
