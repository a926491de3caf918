"""Kills a Trainer and a loop 50 times each, and checks that they end as uninterrupted ones do."""

import random
import sys
import tempfile
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "tests" / "training" / "checkpoint"))
from whole_run import run_with_kills

OPTIONS = {"stop": [600, "iteration"], "every": 2, "workers": 2, "width": 4000}


def kill(is_loop):
    options = {**OPTIONS, "is_loop": is_loop}
    with tempfile.TemporaryDirectory() as folder:
        run_with_kills(Path(folder, "whole"), 0, None, **options)
        hits = run_with_kills(Path(folder, "killed"), 50, random.Random(0), **options)
        whole, killed = (Path(folder, x, "ending0").read_text() for x in ("whole", "killed"))
    print(f"{'A loop' if is_loop else 'A Trainer'}: 50 kills, {hits} of them during a write")
    if whole != killed:
        sys.exit("the weights or the log differ")


if __name__ == "__main__":
    kill(is_loop=False)
    kill(is_loop=True)
