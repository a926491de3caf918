"""A pack is replaced within its folder."""

import itertools
import os
import shutil
import sys

import pytest
from support import linux_only, posix_only, run, write_script

import chainer_ext


def pack(folder, version):
    return chainer_ext.pack(iter([(version, "a")] * 2), folder, exist_ok=True, version=version)


@posix_only
def test_a_kill_at_any_step_hides_no_file_of_the_users(tmp_path):
    folder = tmp_path / "corpus"
    pack(folder, 1)
    (folder / "vocabulary.txt").write_text("a b c")
    names = sorted(os.listdir(folder))

    def die_at(step):
        steps = itertools.count()
        changes = ("os.rename", "os.remove", "os.rmdir")
        sys.addaudithook(lambda event, _: event in changes and next(steps) == step and os._exit(9))

    for step in itertools.count():
        if not (child := os.fork()):
            try:
                die_at(step)
                pack(folder, 2)
            finally:
                os._exit(0)
        status = os.waitpid(child, 0)[1]
        assert (folder / "vocabulary.txt").exists()
        assert pack(folder, 2)[1] == (2, "a") and pack(folder, 1)[1] == (1, "a")
        assert sorted(os.listdir(folder)) == names
        if not status:
            break
    assert step > 8


@linux_only
def test_a_folder_that_is_a_mount_point(tmp_path):
    unshare = "unshare", "--map-root-user", "--mount"
    if not shutil.which("unshare") or run(*unshare, "true", check=False).returncode:
        pytest.skip("cannot mount here")
    source = """
        import os, subprocess, chainer_ext
        os.mkdir("volume")
        subprocess.run(["mount", "-t", "tmpfs", "tmpfs", "volume"], check=True)
        os.mkdir("volume/lost+found")
        for version in 1, 1, 2:
            print(chainer_ext.pack(iter([version]), "volume", exist_ok=True, version=version)[0])
    """
    done = run(*unshare, sys.executable, write_script(tmp_path, source), cwd=tmp_path)
    assert done.stdout.split() == ["1", "1", "2"]


def test_in_memory_on_a_python_that_does_not_name_huge_pages(monkeypatch):
    monkeypatch.delattr("mmap.MADV_HUGEPAGE", raising=False)
    assert list(chainer_ext.pack([1, 2], n_processes=0)) == [1, 2]
