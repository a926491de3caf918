"""Runs the code in the README and the manual. The blocks of a page make one script."""

import importlib.util
import re
import runpy

import pytest
from support import ROOT, run_ranks, run_script, write_script

import chainer_ext

PAGES = {path.name: path for path in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])}


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGES[page].read_text("utf-8"), re.S | re.M)


def tutorial_stages():
    """The tutorial's script, before and after each of its edits."""
    stages = blocks("tutorial.md", "python")[:1]
    for diff in blocks("tutorial.md", "diff"):
        script = stages[-1]
        for hunk in diff.split("@@\n"):
            lines = hunk.splitlines(keepends=True)
            old, new = ("".join(x[1:] for x in lines if x[0] in side) for side in ("- ", "+ "))
            assert script.count(old) == 1
            script = script.replace(old, new)
        stages.append(script)
    return stages


def scripts():
    for page in PAGES:
        found = blocks(page, "python")
        found = {"recipes.md": found, "tutorial.md": []}.get(page, ["".join(found)])
        for number, script in enumerate(filter(None, found)):
            marks = pytest.mark.gpu if page == "gpu.md" else ()
            yield pytest.param(page, script, marks=marks, id=f"{page}-{number}")


@pytest.mark.parametrize(("page", "script"), list(scripts()))
def test_the_code_runs_without_a_warning(page, script, tmp_path):
    for neighbour in re.findall(r"^import (albumentations|datasets|lmdb|optuna)$", script, re.M):
        if not importlib.util.find_spec(neighbour):
            pytest.skip(f"needs {neighbour}")
    if page == "multi-node.md":
        done = run_ranks(write_script(tmp_path, script))
    else:
        done = run_script(tmp_path, script)
    expected = ("Reading the source", "Resuming from")
    assert [x for x in done.stderr.splitlines() if not x.startswith(expected)] == []


@pytest.mark.slow
def test_the_tutorial_step_by_step(tmp_path):
    *earlier, last = tutorial_stages()
    for stage in earlier:
        assert run_script(tmp_path, stage.replace('(6, "epoch")', '(1, "epoch")')).stderr == ""
    assert run_script(tmp_path, last).stderr == ""
    (tmp_path / "train.py").write_text(last)
    printed = run_script(tmp_path, blocks("tutorial.md", "python")[1]).stdout
    assert printed.startswith("{'chain': 1, 'shuffle': 2")


def test_the_reference_is_current():
    page = runpy.run_path(str(ROOT / "docs" / "make_api.py"))["page"]()
    assert PAGES["api.md"].read_text("utf-8") == page, "run docs/make_api.py"


def test_the_reference_has_every_public_name():
    assert set(chainer_ext.__all__) <= set(re.findall(r"\w+", PAGES["api.md"].read_text("utf-8")))


@pytest.mark.parametrize("method", ["fork", "forkserver", "spawn"])
def test_the_recipe_for_lmdb_works_under_every_start_method(method, tmp_path):
    pytest.importorskip("lmdb")
    (script,) = (block for block in blocks("recipes.md", "python") if "import lmdb" in block)
    assert "shuffle=False" in script
    script = script.replace("shuffle=False", f"shuffle=False, start_method={method!r}")
    assert run_script(tmp_path, script).stderr == ""


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```", "", PAGES[page].read_text("utf-8"), flags=re.S)
    for target, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", prose):
        path = PAGES[page].parent / (target or page)
        assert path.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text("utf-8").lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", text).replace(" ", "-") for text in headings]
