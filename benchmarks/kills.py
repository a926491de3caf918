"""Kills a training run 50 times, and checks that it ends as an uninterrupted one does."""

import json
import random
import sys
import tempfile
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "tests" / "checkpoint"))
from whole_run import run_with_kills

OPTIONS = {"stop": [600, "iteration"], "every": 2, "workers": 2, "width": 4000}

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        run_with_kills(Path(folder, "whole"), 0, None, **OPTIONS)
        hits = run_with_kills(Path(folder, "killed"), 50, random.Random(0), **OPTIONS)
        whole, killed = (
            json.loads(Path(folder, x, "ending0").read_text()) for x in ("whole", "killed")
        )
    print(f"50 kills, {hits} of them during a write")
    sys.exit(None if whole == killed else "the weights or the log differ")
