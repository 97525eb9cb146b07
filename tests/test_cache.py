"""Where compiled code is kept, and the message while it is made."""

import os
import subprocess
import sys
import threading
from types import SimpleNamespace

from numba.core.compiler_lock import global_compiler_lock

from evopuffer import jit

from helpers import needs_posix

ONE_KERNEL = """
import numpy as np
from evopuffer import jit
from evopuffer.envs.outputs import first_not_finite

with jit.announcing_compilation():
    observations, rewards = np.zeros((1, 1), np.float32), np.full(1, np.nan)
    print(first_not_finite(np.arange(1), (observations, observations, rewards, rewards)))
"""


def printed(tmp_path, home):
    environment = {name: value for name, value in os.environ.items() if "CACHE" not in name}
    environment |= {"HOME": str(home), "USERPROFILE": str(home), "TMPDIR": str(tmp_path)}
    command = [sys.executable, "-c", ONE_KERNEL]
    return subprocess.run(command, env=environment, capture_output=True, text=True, check=True).stdout.splitlines()


def test_only_the_first_run_compiles_and_says_so(tmp_path):
    assert printed(tmp_path, tmp_path) == ["compiling, for up to half a minute; later runs start at once", "(0, 2)"]
    assert printed(tmp_path, tmp_path) == ["(0, 2)"]
    assert list(tmp_path.glob(".cache/evopuffer/**/*.nbc"))


@needs_posix
def test_without_a_home_to_write_in_the_cache_is_temporary_unless_others_could_write_there(tmp_path):
    # Not even root can make a folder inside a file.
    home, temporary = tmp_path / "file", tmp_path / f"evopuffer-{os.getuid()}"
    home.touch()
    assert "compiling" in printed(tmp_path, home)[0]
    assert printed(tmp_path, home) == ["(0, 2)"]
    temporary.chmod(0o777)
    assert "set NUMBA_CACHE_DIR" in printed(tmp_path, home)[0]


def add_one(number):
    return number + 1


def test_a_damaged_cache_file_is_compiled_and_written_again(tmp_path, monkeypatch):
    def cache_hits():
        compiled = jit.kernel(add_one)
        assert compiled(41) == 42
        return compiled.stats.cache_hits.total()

    def flipped(content, position):
        return content[:position] + bytes([content[position] ^ 1]) + content[position + 1 :]

    monkeypatch.setattr(jit, "_cache_folder", lambda: tmp_path)
    assert [cache_hits(), cache_hits()] == [0, 1]
    [file] = [path for path in tmp_path.rglob("*") if path.is_file()]
    good = file.read_bytes()
    # The first quarter of the file lies within the machine code, where a changed byte still unpickles.
    for damaged in (b"", good[: len(good) // 2], flipped(good, 0), flipped(good, len(good) // 4)):
        file.write_bytes(damaged)
        assert [cache_hits(), cache_hits()] == [0, 1]


def test_the_compile_clock_counts_overlapping_threads_once_and_includes_the_present_compilation(monkeypatch):
    now = 100.0
    monkeypatch.setattr(jit, "time", SimpleNamespace(perf_counter=lambda: now))
    before = jit.compile_seconds()

    def compile_nothing():
        with global_compiler_lock:
            pass

    waiting = threading.Thread(target=compile_nothing)
    with global_compiler_lock, global_compiler_lock:
        waiting.start()
        now += 3
        assert round(jit.compile_seconds() - before, 6) == 3
        now += 1
    waiting.join()
    now += 50
    assert round(jit.compile_seconds() - before, 6) == 4


def test_any_change_of_source_gets_a_new_cache_and_caches_that_are_not_used_are_deleted(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(jit, "__file__", str(tmp_path / "jit.py"))
    folders = []
    for value in (1, 2, 3):
        (tmp_path / "constants.py").write_text(f"BETA = {value}")
        folders.append(jit._cache_folder.__wrapped__())
        if value == 1:
            os.utime(folders[0], (0, 0))
    assert len(set(folders)) == 3
    assert [folder.exists() for folder in folders] == [False, True, True]
