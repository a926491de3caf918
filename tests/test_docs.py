"""Runs the code in the README and the manual. The blocks of a page make one script."""

import re

import pytest
from support import ROOT, run_ranks, run_script, write_script

import chainer_ext

PAGES = {path.name: path for path in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]}


def blocks(page, language):
    return "".join(re.findall(rf"^```{language}\n(.*?)^```", PAGES[page].read_text(), re.S | re.M))


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, marks=[pytest.mark.gpu] * (page == "gpu.md"))
        for page in PAGES
        if blocks(page, "python")
    ],
)
def test_the_code_runs_without_a_warning(page, tmp_path):
    if page == "multi-node.md":
        done = run_ranks(write_script(tmp_path, blocks(page, "python")))
    else:
        done = run_script(tmp_path, blocks(page, "python"))
    assert done.stderr == ""


@pytest.mark.parametrize("side", "-+")
def test_both_sides_of_the_readmes_diff_train(side, tmp_path):
    lines = [line[1:] for line in blocks("README.md", "diff").splitlines() if line[0] in side + " "]
    script = [
        "import chainer, numpy",
        "from chainer.training import StandardUpdater, Trainer",
        "if __name__ == '__main__':",
        "    train = [(numpy.ones(2, 'f'), numpy.int32(0))] * 64",
        "    model = chainer.links.Classifier(chainer.links.Linear(2))",
        "    optimizer = chainer.optimizers.SGD().setup(model)",
        *(f"    {line}" for line in lines),
        "    trainer.run()",
        "    print(updater.epoch, getattr(iterator, 'shuffling', None))",
    ]
    shuffling = True if side == "+" else None
    assert run_script(tmp_path, "\n".join(script)).stdout == f"20 {shuffling}\n"


def test_the_reference_has_every_public_name():
    assert set(chainer_ext.__all__) <= set(re.findall(r"\w+", PAGES["api.md"].read_text()))


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", PAGES[page].read_text()):
        path = PAGES[page].parent / (target or page)
        assert path.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text().lower(), re.M)
            assert anchor in [re.sub(r"[^\w ]", "", text).replace(" ", "-") for text in headings]
