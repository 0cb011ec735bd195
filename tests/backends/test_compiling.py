import errno
import importlib.util
import os
import sys
import tempfile

import pytest
import torch
from numba import config
from numba.core.caching import IndexDataCacheFile

from mindspeed_npu.backends import compiling

KERNELS = """
from mindspeed_npu.backends.compiling import compiled

@compiled
def halve(x):
    return x / 2

@compiled
def quarter(x):
    return halve(halve(x))
"""


def load(path):
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = sys.modules[path.stem] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def result_and_compilations(module):
    return module.quarter(2.0), sum(module.quarter.stats.cache_misses.values())


def compile_together(subject, path):
    module = load(path)
    torch.distributed.barrier()
    return result_and_compilations(module)


@pytest.mark.ranks(4)
def test_ranks_that_start_together_compile_a_kernel_once(ranks, tmp_path):
    path = tmp_path / "fresh_kernels.py"
    path.write_text(KERNELS)
    assert sorted(ranks.run(compile_together, path)) == [(0.5, 0), (0.5, 0), (0.5, 0), (0.5, 1)]


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Loads the kernels as a new process would, from a package and for a user of this test's own."""
    (tmp_path / "package").mkdir()
    (tmp_path / "package/fresh_kernels.py").write_text(KERNELS)
    monkeypatch.setattr(config, "CACHE_DIR", "")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))

    def start():
        compiling._digest.cache_clear()
        compiling._private_folder.cache_clear()
        return result_and_compilations(load(tmp_path / "package/fresh_kernels.py"))

    yield start
    compiling._private_folder.cache_clear()


def block(*paths):
    """A file in a folder's place stops root too, which permissions would not."""
    for path in paths:
        path.touch()


def test_a_change_to_a_file_beside_the_kernel_compiles_it_again(start, tmp_path):
    assert [start(), start()] == [(0.5, 1), (0.5, 0)]
    (tmp_path / "package/inlined.py").write_text("WIDTH = 32")
    assert [start(), start()] == [(0.5, 1), (0.5, 0)]


@pytest.mark.parametrize(
    ("blocked", "place"), [(["package/__pycache__"], "home"), (["package/__pycache__", "home"], "mindspeed_npu-*")]
)
def test_a_read_only_install_is_cached_elsewhere(start, tmp_path, blocked, place):
    block(*(tmp_path / name for name in blocked))
    assert [start(), start()] == [(0.5, 1), (0.5, 0)]
    assert list(tmp_path.glob(f"{place}/**/*quarter*.nbi"))
    assert config.CACHE_DIR == ""


def test_no_code_is_loaded_from_a_folder_that_others_can_write_to(start, tmp_path, caplog):
    block(tmp_path / "package/__pycache__", tmp_path / "home")
    start()
    next(tmp_path.glob("mindspeed_npu-*")).chmod(0o777)
    assert start() == (0.5, 1)
    assert "NUMBA_CACHE_DIR" in caplog.text


def test_machines_that_share_a_cache_do_not_load_each_others_code(start, tmp_path, monkeypatch):
    """No lock reaches another machine. Here it saves a second signature while the first is being saved."""
    path, save_data = tmp_path / "package/fresh_kernels.py", IndexDataCacheFile._save_data

    def overtaken(files, name, code):
        monkeypatch.setattr(IndexDataCacheFile, "_save_data", save_data)
        # The other machine looked before this one's index was there.
        with monkeypatch.context() as earlier:
            earlier.setattr(IndexDataCacheFile, "_load_index", lambda _: {})
            load(path).halve(3j)
        save_data(files, name, code)

    monkeypatch.setattr(IndexDataCacheFile, "_save_data", overtaken)
    load(path).halve(3.0)
    later = load(path).halve
    assert later(3j) == 1.5j
    assert later(3.0) == 1.5
    assert not later.stats.cache_misses


def test_a_full_disk_neither_stops_a_kernel_nor_leaves_its_old_code_in_force(start, tmp_path, monkeypatch, caplog):
    def no_room(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    start()
    (tmp_path / "package/fresh_kernels.py").write_text(KERNELS.replace("x / 2", "x / 4.0"))
    with monkeypatch.context() as full:
        full.setattr(IndexDataCacheFile, "_save_data", no_room)
        assert start() == (0.125, 1)
    assert "NUMBA_CACHE_DIR" in caplog.text
    assert [start(), start()] == [(0.125, 1), (0.125, 0)]


@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
@pytest.mark.parametrize("length", [0, 40])
def test_files_that_were_cut_short_are_replaced(start, tmp_path, suffix, length):
    start()
    for path in tmp_path.glob(f"package/__pycache__/*.{suffix}"):
        os.truncate(path, length)
    assert [start(), start()] == [(0.5, 1), (0.5, 0)]
