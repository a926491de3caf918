"""What editors, type checkers and error messages tell a user of our names."""

import re
import sys

import numpy
import pytest
from support import ROOT, Serial, run

import chainer_ext

SLIPS = """
import chainer_ext

train, test = chainer_ext.make_iterators([1], [2], 1, seed=0)
print(train.epoch, test.epoch, train.batches_per_epoch, chainer_ext.__version__)
chainer_ext.MultiprocessIterator([1], 1, n_processes=2, last_batch="drop").start_shuffle()
chainer_ext.SerialIterator([1], 1, sed=1)  # wrong
chainer_ext.MultiprocessIterator([1], 1, last_batch="dorp")  # wrong
chainer_ext.MultithreadIterator([1], 1, n_processes=2)  # wrong
chainer_ext.make_iterators([1], None, 1, sed=1)  # wrong
chainer_ext.tune([1], 1, on_error="ignore")  # wrong
chainer_ext.pack([1], verison=1)  # wrong
chainer_ext.Checkpoint(kep=1)  # wrong
"""


@pytest.mark.slow
def test_mypy_finds_each_slip_and_nothing_in_the_readmes_program(tmp_path):
    pytest.importorskip("mypy")
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    (tmp_path / "readme.py").write_text("".join(re.findall(r"```python\n(.*?)```", readme, re.S)))
    (tmp_path / "slips.py").write_text(SLIPS)
    options = ["--follow-imports=silent", "--ignore-missing-imports", "--check-untyped-defs"]
    scripts = [tmp_path / "readme.py", tmp_path / "slips.py"]
    printed = run(
        sys.executable, "-m", "mypy", "--config-file=", *options, *scripts, check=False, cwd=ROOT
    ).stdout
    wrong = {("slips", str(n)) for n, x in enumerate(SLIPS.splitlines(), 1) if "# wrong" in x}
    assert set(re.findall(r"(\w+)\.py:(\d+): error", printed)) == wrong, printed


@pytest.mark.parametrize(
    ("keyword", "advice"),
    [
        ("sed", "'seed'"),
        ("num_workers", "n_processes"),
        ("drop_last", "last_batch"),
        ("collate_fn", "converter"),
    ],
)
def test_an_unknown_keyword_names_the_class_and_ours(make, keyword, advice):
    with pytest.raises(TypeError, match=rf"^(Serial|Multi\w+)Iterator\(\).*{keyword}.*{advice}"):
        make([1], 1, **{keyword: 1})


def test_a_sampler_in_the_wrong_place_is_pointed_to_the_right_one():
    with pytest.raises(TypeError, match="batch_sampler="):
        Serial([1], 1, order_sampler=chainer_ext.LengthBatchSampler([1], 9))
    with pytest.raises(TypeError, match="order_sampler="):
        Serial([1], batch_sampler=chainer_ext.BlockShuffleOrderSampler(4))


@pytest.mark.parametrize(
    ("thing", "words"),
    [
        (Serial(range(2000), 8), "SerialIterator: 2,000 examples, batches of 8, shuffled"),
        (chainer_ext.LengthBatchSampler([1], 9), "max_tokens=9"),
        (chainer_ext.BlockShuffleOrderSampler(4), "block_size=4"),
        (chainer_ext.BootstrapDataset(numpy.arange(9), None, 3, 2, 1), "BootstrapDataset"),
        (chainer_ext.ExponentialIntervalTrigger(5, "iteration"), "5, 'iteration'"),
    ],
)
def test_a_repr_says_what_a_thing_is(thing, words):
    assert words in repr(thing) and " at 0x" not in repr(thing)
