"""Start and stop experiment trackers. Each follows the run's logs from its own process, so it cannot block training.

Accelerate's trackers may hang, and a thread could not be ended.
"""

import importlib.util
import json
import math
import os
import queue
import secrets
import subprocess
import sys
import tempfile
import threading
import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from evopuffer.callbacks import Episode, Update
from evopuffer.config.secrets import holds_secret, redacted
from evopuffer.config.sections import LogConfig
from evopuffer.errors import ConfigError, Stopped, warn
from evopuffer.networks.normalizer import RunningMean
from evopuffer.processes import kill_with_descendants, start_module
from evopuffer.run import events
from evopuffer.storage import run_folder
from evopuffer.storage.files import write_atomically, writing
from evopuffer.text import escape_controls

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
# A tracker that has fallen this many points behind misses the later ones.
_MOST_WAITING_POINTS = 1000


def check_trackers(config: LogConfig) -> None:
    """Refuse a tracker that is not installed, which Accelerate would silently skip."""
    for name in config.trackers:
        if importlib.util.find_spec(name) is None:
            raise ConfigError(f"log.trackers has {name}, which is not installed; run: pip install {name}")


def log_in(config: LogConfig) -> None:
    """Let W&B ask for a login now, in a terminal. Its own process has none to ask in."""
    mode = config.options.get("wandb", {}).get("mode") or os.environ.get("WANDB_MODE", "online")
    if "wandb" in config.trackers and mode == "online" and sys.stdin and sys.stdin.isatty():
        # It asks only if it has no key. If it gets none, the tracker fails with a warning, and the run goes on.
        subprocess.run([sys.executable, "-P", "-c", "import wandb; wandb.login(verify=False)"], check=False)


def state_file(folder: Path, name: str) -> Path:
    """Return the file with a tracker's run `id`, the `generations` it was sent, and perhaps `url` and `project`."""
    return folder / run_folder.TRACKERS / f"{name}.json"


class _TrackerProcess:
    """It finishes at a line with the run's exit code. If its stdin closes without one, the run has been killed."""

    def __init__(self, name: str, folder: Path) -> None:
        environment = {key: value for key, value in os.environ.items() if not key.startswith(_LAUNCHER_PREFIXES)}
        environment |= {"OMP_NUM_THREADS": "1"}
        self.output = output = tempfile.TemporaryFile()  # noqa: SIM115 (closed in `Trackers._reap`)
        streams: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": output, "stderr": output}
        self.process = start_module(
            "evopuffer.report.tracker_main", (name, folder.absolute()), environment, sys.path, **streams
        )
        self.has_shown_url = False
        self.lines: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        """A thread writes these to its stdin, which may be full. An empty one closes it."""
        threading.Thread(target=self._write_lines, name=f"evopuffer-{name}", daemon=True).start()

    def _write_lines(self) -> None:
        assert self.process.stdin is not None
        with suppress(OSError), self.process.stdin as stdin:
            while line := self.lines.get():
                stdin.write(line)
                stdin.flush()


class Trackers(events.Observer):
    def __init__(self, folder: Path, config: LogConfig, generation: int, quiet: bool) -> None:
        """`generation` is the last one in the logs, which a resume may have cut back to its checkpoint."""
        self._folder, self._timeout, self._quiet = folder, config.timeout, quiet
        self._has_finished = False
        self._generation = self._last_generation = generation
        self._means: dict[str, RunningMean] = defaultdict(RunningMean)
        self._last_point_time = time.monotonic()
        self._running: dict[str, _TrackerProcess] = {}
        for name in dict.fromkeys(config.trackers):
            _rewind(state_file(folder, name), generation)
            self._running[name] = _TrackerProcess(name, folder)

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
            self._check_processes()

    def on_generation(self, event: events.Generation) -> None:
        self._last_generation = event.run_state.generation
        self._check_processes()

    def on_finish(self, event: events.Finish) -> None:
        self._has_finished = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        exit_code = 128 + error.signal if isinstance(error, Stopped) else int(error is not None)
        deadline = time.monotonic() + (self._timeout if self._has_finished else min(self._timeout, _SHUTDOWN_SECONDS))
        for tracker in self._running.values():
            # A process that an env has forked may hold the pipe open, so closing it would not be enough.
            tracker.lines.put(json.dumps({"exit_code": exit_code}).encode() + b"\n")
        try:
            for tracker in self._running.values():
                with suppress(subprocess.TimeoutExpired):
                    tracker.process.wait(max(deadline - time.monotonic(), 0))
        finally:
            for name in list(self._running):
                self._reap(name)

    def _send_point(self, steps: int, seconds: float) -> None:
        """Send the means since the last point."""
        point = {"steps": steps, "generation": self._last_generation + 1, "seconds": seconds}
        point |= {f"training/{name}": mean.value for name, mean in self._means.items() if math.isfinite(mean.value)}
        self._means.clear()
        self._last_point_time = time.monotonic()
        for tracker in self._running.values():
            if tracker.lines.qsize() < _MOST_WAITING_POINTS:
                tracker.lines.put(json.dumps(point).encode() + b"\n")

    def _check_processes(self) -> None:
        for name, tracker in list(self._running.items()):
            if tracker.process.poll() is not None:
                self._reap(name)
            elif not tracker.has_shown_url:
                tracker.has_shown_url = self._show_url(name)

    def _show_url(self, name: str) -> bool:
        url = None
        with suppress(OSError):
            url = json.loads(state_file(self._folder, name).read_bytes()).get("url")
        if url and not self._quiet:
            print(escape_controls(f"{name}: {url}"), flush=True)
        return bool(url)

    def _reap(self, name: str) -> None:
        tracker = self._running.pop(name)
        tracker.lines.put(b"")
        with tracker.output as output:
            if (process := tracker.process).poll() is None:
                kill_with_descendants(process.pid)
                process.wait()
                # The tracker may not have uploaded what it logged, so a resume sends those generations again.
                _rewind(state_file(self._folder, name), self._generation)
                warn(f"the tracker {name} has not caught up, and is ended; see log.timeout")
            elif process.returncode:
                output.seek(0)
                cause = (output.read().decode(errors="replace").strip() or "no message").splitlines()[-1]
                warn(f"the tracker {name} failed, which leaves the run as it is: {_redacted(cause)[:300]}")
            else:
                self._show_url(name)


def _rewind(path: Path, generation: int) -> None:
    # A W&B run can be resumed only in its own project, whatever the variable says by then.
    state = {"id": secrets.token_hex(8), "generations": 0, "project": os.environ.get("WANDB_PROJECT")}
    with suppress(OSError, ValueError, TypeError, KeyError):
        saved = json.loads(path.read_bytes())
        state = {"id": str(saved["id"]), "generations": min(saved["generations"], generation)}
        state["project"] = saved.get("project")
    with writing(path):
        path.parent.mkdir(exist_ok=True)
    write_atomically(path, json.dumps(state).encode(), sync=False)


def _redacted(text: str) -> str:
    for key, value in os.environ.items():
        if len(value) > 5 and holds_secret(key, value):
            text = text.replace(value, f"${key}")
    return redacted(text)
