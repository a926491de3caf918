"""Our classes, called as the Chainer backend of ESPnet 0.10.6 calls its own."""

import chainer
import numpy
import pytest
from chainer.training import extensions

import chainer_ext


class AccumulatingUpdater(chainer.training.StandardUpdater):
    """It assigns `device`, takes a batch of one minibatch, and counts only every second update."""

    def __init__(self, iterator, optimizer):
        super().__init__(iterator, optimizer, device=-1)
        self.device, self.forwards, self.seen = -1, 0, []

    def update(self):
        assert self.device == -1
        (utterances,) = self.get_iterator("main").next()
        self.seen.append(len(utterances[0]))
        optimizer = self.get_optimizer("main")
        if not self.forwards:
            optimizer.target.cleargrads()
        chainer.functions.sum(optimizer.target(numpy.concatenate(utterances)) ** 2).backward()
        self.forwards = (self.forwards + 1) % 2
        if not self.forwards:
            optimizer.update()
            self.iteration += 1


def load_features(frames):
    return [numpy.random.randn(frames, 3).astype("f") for _ in range(2)]


@pytest.mark.parametrize("workers", [0, 2])
def test_sortagrad_trains_and_resumes_bit_for_bit(workers, tmp_path):
    def train(resume=None):
        numpy.random.seed(1)
        options = {"batch_size": 1, "shuffle": False}
        dataset = chainer.datasets.TransformDataset(list(range(1, 9)), load_features)
        if workers:
            options.update(n_processes=workers, n_prefetch=8, maxtasksperchild=20)
        name = f"ToggleableShuffling{'Multiprocess' if workers else 'Serial'}Iterator"
        iterators = [getattr(chainer_ext, name)(dataset, **options)]
        optimizer = chainer.optimizers.AdaDelta().setup(chainer.links.Linear(3, 2))
        updater = AccumulatingUpdater(iterators[0], optimizer)
        trainer = chainer.training.Trainer(updater, (4, "epoch"), out=str(tmp_path))
        trainer.extend(chainer_ext.ShufflingEnabler(iterators), trigger=(2, "epoch"))
        if resume:
            chainer.serializers.load_npz(str(tmp_path / resume), trainer)
        trainer.extend(extensions.snapshot(filename="ep{.updater.epoch}"), trigger=(1, "epoch"))
        trainer.run()
        return updater.seen, optimizer.target.W.array.tobytes()

    seen, weights = train()
    assert seen[:16] == [*range(1, 9)] * 2 != seen[16:]
    for epoch in (1, 2, 3):
        assert train(f"ep{epoch}") == (seen[8 * epoch :], weights)
