"""Accelerate's trackers, with what it leaves out for two of them: resuming, plots and the winner."""

import io
from pathlib import Path
from typing import Any

from accelerate import Accelerator
from matplotlib.image import imread

from evopuffer.checkpoint import run_folder
from evopuffer.config.loading import dump_config
from evopuffer.config.schema import Config
from evopuffer.report.plots.files import figures_of, image_of
from evopuffer.report.record import RunRecord, flat_settings


class Client:
    url: str | None = None

    def __init__(self, name: str, folder: Path, config: Config, options: dict[str, Any], settings: Any) -> None:
        self._accelerator = Accelerator(cpu=True, log_with=name, project_dir=str(folder / run_folder.TRACKERS / name))
        given = {str(tracker): own for tracker, own in config.log.options.items()}
        self._accelerator.init_trackers(config.log.project, settings, {name: options | given.get(name, {})})
        self._own = self._accelerator.get_tracker(name, unwrap=True)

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

    def finish(self) -> None:
        self._accelerator.end_training()


class _Wandb(Client):
    def __init__(self, folder: Path, config: Config, run_id: str) -> None:
        options = {"id": run_id, "resume": "allow", "name": folder.name, "dir": str(folder / run_folder.TRACKERS)}
        super().__init__("wandb", folder, config, options, config.model_dump(mode="json"))
        # Its own step may only rise, so it would drop what a resume does again.
        self._own.define_metric("steps")
        self._own.define_metric("*", step_metric="steps")
        self.url = None if self._own.offline else self._own.url

    def log(self, scalars: dict[str, float]) -> None:
        self._accelerator.log(scalars)

    def log_results(self, run: RunRecord) -> None:
        import wandb

        assert run.summary is not None
        super().log_results(run)
        plots = {f"plots/{name}": wandb.Image(image) for name, image in _images(run).items()}
        self._accelerator.log({"steps": run.summary["steps"], **plots})
        self._own.summary["winner/settings"] = run.summary["settings"]
        winner = wandb.Artifact(f"winner-{self._own.id}", "model")
        winner.add_dir(str(run.folder / run_folder.WINNER.parent))
        self._own.log_artifact(winner)


class _TensorBoard(Client):
    def __init__(self, folder: Path, config: Config, steps: int) -> None:
        # Accelerate would put the settings in a run of their own, and another at each resume.
        super().__init__("tensorboard", folder, config, {"purge_step": steps + 1} if steps else {}, None)
        self._own.add_text("config", _as_code(dump_config(config)), steps and steps + 1)

    def log_results(self, run: RunRecord) -> None:
        assert run.summary is not None
        super().log_results(run)
        for name, image in _images(run).items():
            self._own.add_image(f"plots/{name}", image, run.summary["steps"], dataformats="HWC")
        self._own.add_text("winner/settings", _as_code(dump_config(run.summary["settings"])), run.summary["steps"])


def client_for(name: str, folder: Path, config: Config, run_id: str, steps: int) -> Client:
    """`steps` is how far the tracker has the run already."""
    if name == "wandb":
        return _Wandb(folder, config, run_id)
    if name == "tensorboard":
        return _TensorBoard(folder, config, steps)
    settings = {key: str(value) for key, value in flat_settings(config.model_dump(mode="json"))}
    return Client(name, folder, config, {}, settings)


def _images(run: RunRecord) -> dict[str, Any]:
    pixels = {name: imread(io.BytesIO(image_of(figure))) for name, figure in figures_of([run]).items()}
    return {name: (255 * each[..., :3]).round().astype("uint8") for name, each in pixels.items()}


def _as_code(text: str) -> str:
    """TensorBoard reads text as Markdown."""
    return "".join(f"    {line}\n" for line in text.splitlines())
