"""Where compiled code is kept, and the message while it is made."""

import os
import subprocess
import sys

ONE_KERNEL = """
import numpy as np
from evopuffer import jit
from evopuffer.rollout.checking import first_not_finite

with jit.announcing_compilation():
    observations, rewards = np.zeros((1, 1), np.float32), np.full(1, np.nan)
    print(first_not_finite(np.arange(1), (observations, observations, rewards, rewards)))
"""


def printed(tmp_path, home):
    environment = {name: value for name, value in os.environ.items() if "CACHE" not in name}
    environment |= {"HOME": str(home), "TMPDIR": str(tmp_path)}
    command = [sys.executable, "-c", ONE_KERNEL]
    return subprocess.run(command, env=environment, capture_output=True, text=True, check=True).stdout.splitlines()


def test_only_the_first_run_compiles_and_says_so(tmp_path):
    assert printed(tmp_path, tmp_path) == ["compiling, for up to half a minute; later runs start at once", "(0, 2)"]
    assert printed(tmp_path, tmp_path) == ["(0, 2)"]
    assert list(tmp_path.glob(".cache/evopuffer/**/*.nbc"))


def test_without_a_home_to_write_in_the_cache_is_temporary_unless_others_could_write_there(tmp_path):
    # Not even root can make a folder inside a file.
    home, temporary = tmp_path / "file", tmp_path / f"evopuffer-{os.getuid()}"
    home.touch()
    assert "compiling" in printed(tmp_path, home)[0]
    assert printed(tmp_path, home) == ["(0, 2)"]
    temporary.chmod(0o777)
    assert "set NUMBA_CACHE_DIR" in printed(tmp_path, home)[0]
