"""The disk cache is only a shortcut: whatever state it is in, the right image comes back."""

import errno
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

from amp_kit.ops.cuda import cache, compiler
from amp_kit.ops.cuda.catalog import program_for
from amp_kit.ops.kernels.norm import NORM


@pytest.fixture
def directory(tmp_path, monkeypatch):
    monkeypatch.setenv("AMP_KIT_CACHE_DIR", str(tmp_path / "new" / "cache"))
    return tmp_path / "new" / "cache"


def builds(key="key"):
    build = mock.Mock(return_value=key.encode() * 50)
    assert cache.cached(key, build) == build.return_value
    return build.called


def test_each_key_is_built_once(directory):
    assert [builds(key) for key in "abab"] == [True, True, False, False]
    assert len(list(directory.iterdir())) == 2


@pytest.mark.parametrize("damage", ["emptied", "cut short", "one bit", "another entry"])
def test_a_damaged_entry_is_replaced(directory, damage):
    builds("other")
    (other,) = directory.iterdir()
    builds()
    (path,) = set(directory.iterdir()) - {other}
    good = path.read_bytes()
    flipped = good[:-1] + bytes([good[-1] ^ 1])
    bad = {"emptied": b"", "cut short": good[:-1], "one bit": flipped}
    path.write_bytes(bad.get(damage, other.read_bytes()))
    assert [builds(), builds()] == [True, False]


# By errors, since permissions do not stop root.
@pytest.mark.parametrize(
    ("step", "code"),
    [("mkdir", errno.EROFS), ("write_bytes", errno.ENOSPC), ("replace", errno.EACCES)],
)
def test_a_cache_that_cannot_be_written_is_still_read(directory, monkeypatch, step, code):
    builds("old")
    monkeypatch.setattr(Path, step, mock.Mock(side_effect=OSError(code, "refused")))
    assert [builds("old"), builds(), builds()] == [False, True, True]
    assert len(list(directory.iterdir())) == 1


def test_a_file_in_place_of_the_directory(directory):
    directory.parent.touch()
    assert [builds(), builds()] == [True, True]


def test_the_default_directory(monkeypatch, tmp_path):
    monkeypatch.delenv("AMP_KIT_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert cache.directory() == tmp_path / "amp_kit"


# Loads the module alone, as importing torch in each would take most of a minute.
RANK = """
import runpy, sys
cached = runpy.run_path(sys.argv[1])["cached"]
print(flush=True)
sys.stdin.readline()
for key in [*range(20)] * 2:
    image = bytes([key]) * 500_000
    assert cached(key, lambda: image) == image
"""


def test_many_ranks_start_at_once(directory):
    command = [sys.executable, "-I", "-S", "-c", RANK, cache.__file__]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    ranks = [subprocess.Popen(command, **pipes) for _ in range(8)]
    for rank in ranks:
        rank.stdout.readline()
    for rank in ranks:
        rank.stdin.write(b"\n")
        rank.stdin.flush()
    for rank in ranks:
        rank.communicate()
    assert [rank.returncode for rank in ranks] == [0] * 8
    assert len(list(directory.iterdir())) == 20
    for key in range(20):
        assert cache.cached(key, lambda: b"not cached") == bytes([key]) * 500_000


@pytest.mark.skipif(sys.platform != "linux", reason="NVRTC is installed only on Linux")
def test_the_key_holds_all_that_an_image_depends_on(directory, monkeypatch):
    monkeypatch.setattr(compiler, "compile_program", compiles := mock.Mock(return_value=b"image"))
    norm, (main, headers) = program_for(NORM, torch.float32), compiler.sources()
    for arguments in [(norm, 90), (norm, 90), (norm, 80), (program_for(NORM, torch.float16), 90)]:
        compiler.load_or_compile(*arguments)
    assert compiles.call_count == 3
    for changed in [(main + b" ", headers), (main, headers | {"abi.h": b""})]:
        monkeypatch.setattr(compiler, "sources", lambda changed=changed: changed)
        compiler.load_or_compile(norm, 90)
    monkeypatch.setattr(compiler.library("nvrtc"), "nvrtcVersion", lambda: (0, 99, 0))
    compiler.load_or_compile(norm, 90)
    assert compiles.call_count == 6
