"""The process of one experiment tracker: it sends each generation from a run's logs, and the results at the end.

It uses Accelerate's trackers. For wandb and TensorBoard it adds what they lack: resuming, plots and the winner.
"""

import io
import json
import math
import os
import queue
import statistics
import sys
import threading
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

from accelerate import Accelerator
from matplotlib.image import imread

from evopuffer.config.loading import dump_config
from evopuffer.config.schema import Config
from evopuffer.config.sections import LogConfig
from evopuffer.report.plots import effects_of, figures_of, image_of
from evopuffer.report.record import RunRecord, best_of, flat_settings
from evopuffer.report.trackers import state_file
from evopuffer.storage import run_folder
from evopuffer.storage.files import write_atomically
from evopuffer.storage.logs import Row, read_rows
from evopuffer.storage.stored_run import stored_config

_POLL_SECONDS = 0.5


class Client:
    url: str | None = None

    def __init__(self, name: str, folder: Path, config: Config, options: dict[str, Any], settings: Any) -> None:
        self._accelerator = Accelerator(cpu=True, log_with=name, project_dir=str(folder / run_folder.TRACKERS / name))
        user_options = {str(tracker): arguments for tracker, arguments in config.log.options.items()}
        options = options | user_options.get(name, {})
        # Accelerate passes the project itself, and a second one among the options would be a TypeError.
        self._accelerator.init_trackers(options.pop("project", config.log.project), settings, {name: options})
        self._tracker = self._accelerator.get_tracker(name, unwrap=True)

    def log(self, scalars: dict[str, float]) -> None:
        self._accelerator.log(scalars, step=int(scalars["steps"]))

    def log_results(self, run: RunRecord) -> None:
        assert run.summary is not None
        self.log(
            {
                "steps": run.summary["steps"],
                "winner/member": run.summary["winner"],
                "winner/score": run.summary["score"],
            }
        )

    def finish(self, exit_code: int) -> None:
        self._accelerator.end_training()


class _Wandb(Client):
    def __init__(self, folder: Path, config: Config, state: Row) -> None:
        options = {"id": state["id"], "resume": "allow", "dir": str(folder / run_folder.TRACKERS)}
        options["name"] = os.environ.get("WANDB_NAME") or folder.name
        if state["project"] and config.log.project == LogConfig().project:
            options["project"] = state["project"]
        super().__init__("wandb", folder, config, options, config.model_dump(mode="json"))
        # wandb's built-in step may only rise, so it would drop the generations that a resumed run repeats.
        self._tracker.define_metric("steps")
        self._tracker.define_metric("*", step_metric="steps")
        self.url = None if self._tracker.offline else self._tracker.url

    def log(self, scalars: dict[str, float]) -> None:
        self._accelerator.log(scalars)

    def log_results(self, run: RunRecord) -> None:
        import wandb

        assert run.summary is not None
        super().log_results(run)
        plots = {f"plots/{name}": wandb.Image(image) for name, image in _images(run).items()}
        self._accelerator.log({"steps": run.summary["steps"], **plots})
        self._tracker.summary["winner/settings"] = run.summary["settings"]
        winner = wandb.Artifact(f"winner-{self._tracker.id}", "model")
        winner.add_dir(str(run.folder / run_folder.WINNER.parent))
        self._tracker.log_artifact(winner)

    def finish(self, exit_code: int) -> None:
        self._tracker.finish(exit_code=exit_code)


class _TensorBoard(Client):
    def __init__(self, folder: Path, config: Config, steps: int) -> None:
        first_step = steps + 1 if steps else 0
        # TensorBoard's Python reader takes the first purge that it meets for the start, so the start needs one too.
        # Accelerate would put the settings in a run of their own, and another at each resume.
        super().__init__("tensorboard", folder, config, {"purge_step": first_step}, None)
        self._tracker.add_text("config", _as_code(dump_config(config)), first_step)

    def log_results(self, run: RunRecord) -> None:
        assert run.summary is not None
        super().log_results(run)
        for name, image in _images(run).items():
            self._tracker.add_image(f"plots/{name}", image, run.summary["steps"], dataformats="HWC")
        self._tracker.add_text("winner/settings", _as_code(dump_config(run.summary["settings"])), run.summary["steps"])


def client_for(name: str, folder: Path, config: Config, state: Row, steps: int) -> Client:
    """Start the named tracker. `steps` is how many of the run's env steps it has already been sent."""
    if name == "wandb":
        return _Wandb(folder, config, state)
    if name == "tensorboard":
        return _TensorBoard(folder, config, steps)
    settings = {key: str(value) for key, value in flat_settings(config.model_dump(mode="json"))}
    return Client(name, folder, config, {}, settings)


def scalars_of(generation: Row, members: list[Row], minimizes: bool = False) -> dict[str, float]:
    values: Row = {key: generation[key] for key in ("steps", "generation", "seconds")}
    population = {key: value for key, value in generation.items() if key not in values}
    if fitness := [row["fitness"] for row in members if row["fitness"] is not None]:
        best, worst = best_of(fitness, minimizes), best_of(fitness, not minimizes)
        population |= {"best": best, "median": statistics.median(fitness), "worst": worst}
    sections = {"population": population}
    for row in members:
        sections[f"member_{row['member']}"] = {
            key: value for key, value in row.items() if key not in (*values, "member", "stage")
        }
    for section, entries in sections.items():
        values |= {f"{section}/{key}": value for key, value in flat_settings(entries)}
    return {key: float(value) for key, value in values.items() if isinstance(value, int | float)}


def main() -> None:
    name, folder = sys.argv[1], Path(sys.argv[2])
    state = json.loads(state_file(folder, name).read_bytes())
    config = stored_config(folder)
    sent = read_rows(folder / run_folder.GENERATIONS)[: state["generations"]]
    client = client_for(name, folder, config, state, sent[-1]["steps"] if sent else 0)
    state["url"] = client.url
    write_atomically(state_file(folder, name), json.dumps(state).encode(), sync=False)
    # The trainer sends its exit code last, unless it is killed.
    exit_code = 1
    for row, members in _rows(folder):
        exit_code = row.get("exit_code", exit_code)
        if "exit_code" in row or row["generation"] <= state["generations"]:
            continue
        client.log(scalars_of(row, members, config.fitness.minimize) if members else row)
        if members:
            state["generations"] = row["generation"]
            write_atomically(state_file(folder, name), json.dumps(state).encode(), sync=False)
    if (run := RunRecord.read(folder)).summary:
        client.log_results(run)
    client.finish(exit_code)


def _images(run: RunRecord) -> dict[str, Any]:
    figures = figures_of([run], effects_of([run]))
    pixels = {name: imread(io.BytesIO(image_of(figure))) for name, figure in figures.items()}
    return {name: (255 * image[..., :3]).round().astype("uint8") for name, image in pixels.items()}


def _as_code(text: str) -> str:
    """TensorBoard reads text as Markdown."""
    return "".join(f"    {line}\n" for line in text.splitlines())


def _rows(folder: Path) -> Iterator[tuple[Row, list[Row]]]:
    """Yield each generation's row with its members' rows, and each row from stdin with none, until stdin ends."""
    with (
        (folder / run_folder.GENERATIONS).open("rb") as generations,
        (folder / run_folder.METRICS).open("rb") as metrics,
    ):
        points: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        threading.Thread(target=_read_stdin, args=(points,), daemon=True).start()
        line, last = None, 0
        while line != b"":
            line = None
            with suppress(queue.Empty):
                line = points.get(timeout=_POLL_SECONDS)
            point = json.loads(line) if line else {}
            # A point waits for the generations before its own. The members' rows are written before a generation's.
            while last + 1 < point.get("generation", math.inf) and (generation := _next_row(generations)):
                last = generation["generation"]
                yield generation, [json.loads(metrics.readline()) for _ in range(generation["members"])]
            if point:
                yield point, []


def _read_stdin(lines: queue.SimpleQueue[bytes]) -> None:
    """An empty line marks the end. The read is unbuffered, since a buffer's lock would abort an exit on an error."""
    with io.FileIO(sys.stdin.fileno(), closefd=False) as stdin:
        # A trainer that is killed may leave half a line.
        while (line := stdin.readline()).endswith(b"\n"):
            lines.put(line)
            if "exit_code" in json.loads(line):
                break
    lines.put(b"")


def _next_row(file: BinaryIO) -> Any:
    if (line := file.readline()).endswith(b"\n"):
        return json.loads(line)
    file.seek(-len(line), os.SEEK_CUR)
    return None


if __name__ == "__main__":
    main()
