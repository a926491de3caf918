"""Q-learning in a corridor, with a replay buffer. A killed run resumes exactly."""

import argparse
import collections
import random

import chainer
import chainer.functions as F
import chainer.links as L
import numpy

import chainer_ext

CELLS, MOST_STEPS = 7, 30  # The agent starts at the left end, and is rewarded at the right one.
ONE_HOT = numpy.eye(CELLS, dtype="f")


def best_move(network, cell):
    with chainer.no_backprop_mode():
        return int(network(ONE_HOT[[cell]]).array.argmax())


def learn(optimizer, target, transitions):
    cells, moves, next_cells = numpy.array(transitions, "i").T
    is_goal = next_cells == CELLS - 1
    future = target(ONE_HOT[next_cells]).array.max(axis=1)
    wanted = numpy.where(is_goal, 1, 0.8 * future).astype("f")
    values = F.select_item(optimizer.target(ONE_HOT[cells]), moves)
    optimizer.update(F.mean_squared_error, values, wanted)


def play(optimizer, target, replay, exploration):
    """Plays one episode, learns after each step, and returns the number of steps."""
    cell = steps = 0
    while cell < CELLS - 1 and steps < MOST_STEPS:
        is_random = random.random() < exploration
        move = random.randrange(2) if is_random else best_move(optimizer.target, cell)
        next_cell = max(cell + 2 * move - 1, 0)
        replay.append((cell, move, next_cell))
        learn(optimizer, target, random.choices(replay, k=32))
        cell, steps = next_cell, steps + 1
    return steps


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--episodes", type=int, default=60)
    parser.add_argument("--out", default="result/reinforcement")
    parser.add_argument("--afresh", action="store_true", help="do not resume the run in --out")
    args = parser.parse_args()

    numpy.random.seed(0)
    random.seed(0)
    network = chainer.Sequential(L.Linear(CELLS, 32), F.relu, L.Linear(32, 2))
    optimizer = chainer.optimizers.Adam(0.01).setup(network)
    # All that outlives an episode is in the optimizer, in a global generator, or named here.
    target, replay, lengths = network.copy("copy"), collections.deque(maxlen=500), []
    extra = {"target": target, "replay": replay, "lengths": lengths}

    # An interrupted run goes on. A finished one is set aside, and trained anew.
    is_finished = any(each.epoch >= args.episodes for each in chainer_ext.checkpoints(args.out))
    resume = not (args.afresh or is_finished)
    every = 5, "epoch"  # Without an iterator, each episode is an epoch.
    with chainer_ext.LoopCheckpoint(
        args.out, None, optimizer, every, extra=extra, resume=resume
    ) as run:
        for episode in run.epochs(args.episodes):
            lengths.append(play(optimizer, target, replay, max(1 - episode / 30, 0.05)))
            target.copyparams(network)
            print(f"episode {episode}: {lengths[-1]} steps", flush=True)

    print(f"{sum(lengths)} steps in all. The sum of the weights is {network[0].W.array.sum():.8f}")
    print("The policy:", *("<>"[best_move(network, cell)] for cell in range(CELLS - 1)))


if __name__ == "__main__":
    main()
