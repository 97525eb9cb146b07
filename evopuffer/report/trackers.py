"""Start and stop experiment trackers. Each follows the run's logs from its own process, so it cannot block training."""

import importlib.util
import json
import math
import os
import secrets
import select
import signal
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO

from evopuffer.callbacks import Episode, Update
from evopuffer.config.sections import SECRET, LogConfig
from evopuffer.errors import ConfigError, warn
from evopuffer.networks.normalizer import RunningMean
from evopuffer.run import events
from evopuffer.run.checkpoint import run_folder
from evopuffer.run.checkpoint.files import write_atomically, writing

# These variables would make Accelerate mistake a tracker's process for one of the run's ranks.
_LAUNCHER_PREFIXES = (
    "RANK",
    "LOCAL_RANK",
    "WORLD_SIZE",
    "LOCAL_WORLD_SIZE",
    "MASTER_",
    "ACCELERATE_",
    "TORCHELASTIC_",
    "PMI_",
    "OMPI_",
)

# A run that has been told to stop has only so long before it is killed.
_SHUTDOWN_SECONDS = 5
# The `training/` series get a point this often, however long a generation is.
_POINT_SECONDS = 5


def check_trackers(config: LogConfig) -> None:
    """Refuse a tracker that is not installed, which Accelerate would silently skip."""
    for name in config.trackers:
        if importlib.util.find_spec(name) is None:
            raise ConfigError(f"log.trackers has {name}, which is not installed; run: pip install {name}")


def state_file(folder: Path, name: str) -> Path:
    """Return the file with a tracker's run `id`, how many `generations` it has been sent, and perhaps a `url`."""
    return folder / run_folder.TRACKERS / f"{name}.json"


class Trackers(events.Observer):
    def __init__(self, folder: Path, config: LogConfig, generation: int, quiet: bool) -> None:
        """`generation` is the last one in the logs, which a resume may have cut back to its checkpoint."""
        self._folder, self._timeout, self._quiet = folder, config.timeout, quiet
        self._has_finished = False
        self._generation = self._last_generation = generation
        self._means: dict[str, RunningMean] = defaultdict(RunningMean)
        self._last_point_time = time.monotonic()
        environment = {key: value for key, value in os.environ.items() if not key.startswith(_LAUNCHER_PREFIXES)}
        environment |= {"PYTHONPATH": os.pathsep.join(sys.path), "OMP_NUM_THREADS": "1"}
        self._running: dict[str, tuple[subprocess.Popen[bytes], IO[bytes]]] = {}
        for name in dict.fromkeys(config.trackers):
            _rewind(state_file(folder, name), generation)
            output = tempfile.TemporaryFile()  # noqa: SIM115 (closed in `_reap`)
            command = [sys.executable, "-P", "-m", "evopuffer.report.tracker_main", name, str(folder.absolute())]
            # The tracker finishes when its stdin closes, which happens however this process ends.
            process = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=output, stderr=output, env=environment, start_new_session=True
            )
            assert process.stdin is not None
            os.set_blocking(process.stdin.fileno(), False)
            self._running[name] = process, output

    def on_episodes(self, episodes: Sequence[Episode]) -> None:
        for episode in episodes if self._running else ():
            self._means["score"].add(episode.score)
            self._means["episode_length"].add(episode.length)
            for key, value in episode.info.items():
                self._means[f"info.{key}"].add(value)

    def on_update(self, update: Update) -> None:
        for statistics in update.statistics.values() if self._running else ():
            for name, value in statistics.items():
                self._means[name].add(value)

    def on_progress(self, steps: int, seconds: float) -> None:
        if self._running and time.monotonic() - self._last_point_time >= _POINT_SECONDS:
            self._send_point(steps, seconds)

    def on_generation(self, event: events.Generation) -> None:
        self._last_generation = event.run_state.generation
        for name in [name for name, (process, _) in self._running.items() if process.poll() is not None]:
            self._reap(name)

    def on_finish(self, event: events.Finish) -> None:
        self._has_finished = True

    def close(self) -> None:
        deadline = time.monotonic() + (self._timeout if self._has_finished else min(self._timeout, _SHUTDOWN_SECONDS))
        for process, _ in self._running.values():
            assert process.stdin is not None
            process.stdin.close()
        try:
            for process, _ in self._running.values():
                with suppress(subprocess.TimeoutExpired):
                    process.wait(max(deadline - time.monotonic(), 0))
        finally:
            for name in list(self._running):
                self._reap(name)

    def _send_point(self, steps: int, seconds: float) -> None:
        """Send the means since the last point. A tracker that has fallen a whole pipe behind misses it."""
        point = {"steps": steps, "generation": self._last_generation + 1, "seconds": seconds}
        point |= {f"training/{name}": mean.value for name, mean in self._means.items() if math.isfinite(mean.value)}
        self._means.clear()
        self._last_point_time = time.monotonic()
        line = json.dumps(point).encode() + b"\n"
        # A longer line might be written only in part.
        for process, _ in self._running.values() if len(line) <= select.PIPE_BUF else ():
            assert process.stdin is not None
            with suppress(BlockingIOError, BrokenPipeError):
                os.write(process.stdin.fileno(), line)

    def _reap(self, name: str) -> None:
        process, output = self._running.pop(name)
        with output, process:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()
                # The tracker may not have uploaded what it logged, so a resume sends those generations again.
                _rewind(state_file(self._folder, name), self._generation)
                warn(f"the tracker {name} has not caught up, and is ended; see log.timeout")
            elif process.returncode:
                output.seek(0)
                cause = (output.read().decode(errors="replace").strip() or "no message").splitlines()[-1]
                warn(f"the tracker {name} failed, which leaves the run as it is: {_redacted(cause)[:300]}")
            elif not self._quiet and (url := json.loads(state_file(self._folder, name).read_bytes()).get("url")):
                print(f"{name}: {url}")


def _rewind(path: Path, generation: int) -> None:
    state = {"id": secrets.token_hex(8), "generations": 0}
    with suppress(OSError, ValueError, TypeError, KeyError):
        saved = json.loads(path.read_bytes())
        state = {"id": str(saved["id"]), "generations": min(saved["generations"], generation)}
    with writing(path):
        path.parent.mkdir(exist_ok=True)
    write_atomically(path, json.dumps(state).encode(), sync=False)


def _redacted(text: str) -> str:
    for key, value in os.environ.items():
        text = text.replace(value, f"${key}") if len(value) > 5 and SECRET.search(key) else text
    return text
