"""Two real MPI ranks on this machine."""

import pickle
from pathlib import Path

import pytest
from support import run_ranks, write_script

WRAPPERS = ["scatter", "synchronized", "multi_node"]


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    out = tmp_path_factory.mktemp("ranks")
    run_ranks(Path(__file__).with_name("two_ranks.py"), out)
    return [pickle.loads((out / f"rank{rank}.pickle").read_bytes()) for rank in range(2)]


def column(run, number):
    return [example[number] for batch in run[0] for example in batch]


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_all_ranks_switch_in_the_same_iteration(ranks, wrapper):
    for number, rank in enumerate(ranks):
        shard = list(range(10 * number, 10 * number + 10) if wrapper == "scatter" else range(20))
        indices, n = column(rank[wrapper], 0), len(shard)
        switch = -(-2 * n // 3) * 3
        assert indices[:switch] == (shard * 3)[:switch]
        assert indices[switch : switch + 3] != (shard * 3)[switch : switch + 3]
        assert [sorted(indices[k * n : k * n + n]) for k in range(4)] == [shard] * 4


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_resumed_run_ends_with_the_same_weights_on_both_ranks(ranks, wrapper):
    for rank in ranks:
        assert rank[wrapper, "resumed"][0] == rank[wrapper][0][16:]
    assert len({rank[key][1] for rank in ranks for key in (wrapper, (wrapper, "resumed"))}) == 1


def test_wrappers_give_all_ranks_the_same_examples(ranks):
    assert column(ranks[0]["synchronized"], 0) == column(ranks[1]["synchronized"], 0)
    assert ranks[0]["multi_node"] == ranks[1]["multi_node"]


def test_ranks_that_share_a_seed_draw_differently_but_agree_on_validation(ranks):
    assert not set(column(ranks[0]["scatter"], 1)) & set(column(ranks[1]["scatter"], 1))
    assert ranks[0]["virtual"][0] != ranks[1]["virtual"][0]
    assert all(rank["virtual"][0] == rank["virtual"][1] for rank in ranks)  # Workers know the rank.
    assert ranks[0]["validation"] == ranks[1]["validation"]


def test_the_multi_node_evaluator(ranks):
    assert [rank["mean"] for rank in ranks] == pytest.approx([49.5, 49.5])


def test_ranks_under_a_launcher_that_sets_no_variable(tmp_path):
    source = """
        import os, chainer, chainermn, numpy, chainer_ext
        ranks = chainermn.create_communicator("naive")
        for name in ("OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK"):
            os.environ.pop(name, None)
        noise = chainer.datasets.TransformDataset(range(8), lambda i: numpy.random.rand())
        draws = ranks.allreduce_obj(list(chainer_ext.SerialIterator(noise, 1, seed=0).next()))
        assert len(set(draws)) == 2

        view = chainer_ext.BootstrapDataset(numpy.arange(20), None, 4, 2, 1, 5, seed=ranks.rank)
        for unequal in view, range(8 + ranks.rank):
            try:
                chainer_ext.SerialIterator(unequal, 1, shard=ranks)
            except ValueError:
                os.write(1, b"refused ")

        link = chainer.Link()
        batches = chainer_ext.SerialIterator(range(8), 4, False, False, shard=ranks)
        report = lambda x: chainer.report({"mean": x.mean()}, link)
        assert chainer_ext.Evaluator(batches, link, eval_func=report)()["main/mean"] == 3.5
    """
    assert run_ranks(write_script(tmp_path, source)).stdout.split() == ["refused"] * 4
