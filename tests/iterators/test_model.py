"""Random sequences of calls, against a model that knows only which examples an epoch has left."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import KINDS, Computed, Serial, load, save

SIZE = 7


def dataset(offset, bad):
    return Computed(SIZE, lambda i: 1 // (int(i) != bad) * (offset + int(i)))


class Model:
    def __init__(self, shuffling):
        self.shuffling, self.batch_size, self.offset, self.bad = shuffling, 2, 0, None
        self.reset()

    def reset(self):
        self.epoch, self.left = 0, list(range(SIZE))

    def serve(self, indices):
        assert len(indices) == self.batch_size
        for index in indices:
            assert self.shuffling or index == self.left[0]
            self.left.remove(index)
            if not self.left:
                self.epoch, self.left = self.epoch + 1, list(range(SIZE))


calls = st.one_of(
    st.just(("next", None)),
    st.tuples(st.sampled_from(["next", "start_shuffle", "stop_shuffle", "reset"]), st.none()),
    st.tuples(st.just("snapshot"), st.sampled_from(list(KINDS))),
    st.tuples(st.just("batch_size"), st.integers(1, 9)),
    st.tuples(st.just("dataset"), st.none() | st.integers(0, SIZE - 1)),
)


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=40)
@given(st.booleans(), st.lists(calls, min_size=12, max_size=30))
def test_every_class_follows_the_model(kind, shuffle, calls):
    model, tested = Model(shuffle), KINDS[kind](dataset(0, None), 2, shuffle=shuffle, seed=0)
    # It shows which indices a batch that fails had, and the model checks it too.
    witness = Serial(range(SIZE), 2, shuffle=shuffle, seed=0)
    for name, value in calls:
        if name == "next":
            model.serve(indices := witness.next())
            if model.bad in indices:
                with pytest.raises(ZeroDivisionError):
                    tested.next()
            else:
                assert tested.next() == [model.offset + index for index in indices]
        elif name == "snapshot":
            with tested as old:
                tested = load(save(old), KINDS[value](old.dataset, old.batch_size))
        elif name == "batch_size":
            model.batch_size = tested.batch_size = witness.batch_size = value
        elif name == "dataset":
            model.offset, model.bad = model.offset + 10, value
            tested.dataset = dataset(model.offset, value)
        else:
            getattr(tested, name)(), getattr(witness, name)()
            if name == "reset":
                model.reset()
            else:
                model.shuffling = name == "start_shuffle"
        progress = model.epoch, SIZE - len(model.left), model.shuffling
        assert (tested.epoch, tested.current_position, tested.shuffling) == progress
    tested.finalize()
