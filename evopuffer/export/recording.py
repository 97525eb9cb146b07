"""Shows a policy's episodes, or records them as a video or a Minari dataset."""

import importlib.util
import os
import re
import sys
import tempfile
import warnings
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from evopuffer.clock import Clock
from evopuffer.config.names import short_name
from evopuffer.envs.adapters.single import Call
from evopuffer.envs.failures import scalar_reward
from evopuffer.envs.single_env import Recording
from evopuffer.envs.spaces.structure import batch_of
from evopuffer.errors import ConfigError, EnvError
from evopuffer.ppo.evaluate import EvaluationResult
from evopuffer.run.saved_policy import SavedPolicy
from evopuffer.storage.files import write_output, writing

MOST_SHOWN = 3
_VIDEO_PACKAGES = {".gif": ["imageio"], ".mp4": ["imageio", "imageio_ffmpeg"], ".webm": ["imageio", "imageio_ffmpeg"]}
_HEADLESS_MUJOCO = (
    "MuJoCo renders through a display unless it is told otherwise, and this machine has none. Record a video with "
    "MUJOCO_GL=egl in the environment, as in `MUJOCO_GL=egl evopuffer evaluate RUN --video winner.mp4`. On Debian and "
    "Ubuntu that needs the packages libegl1 and libgl1-mesa-dri, and no GPU."
)


class Recorder:
    """Shows episodes, or saves a video or a dataset. The seeds are fixed, so episode i is the same in all of them."""

    def __init__(self, saved: SavedPolicy, episodes: int, seed: int, greedy: bool, clock: Clock) -> None:
        self._saved, self._episodes, self._seed, self._greedy, self._clock = saved, episodes, seed, greedy, clock

    def render(self) -> None:
        self._clock.begin("showing episodes", 0)
        self._show("human", None)

    def record_video(self, path: Path) -> None:
        if (packages := _VIDEO_PACKAGES.get(path.suffix.lower())) is None:
            raise ConfigError(f"the video '{path}' should end in {', '.join(_VIDEO_PACKAGES)}")
        if not all(map(importlib.util.find_spec, packages)):
            raise ConfigError('a video needs more packages; run: pip install "imageio[ffmpeg]"')
        self._clock.begin("recording the video", 0)
        with writing(path), tempfile.TemporaryDirectory() as folder:
            path.parent.mkdir(parents=True, exist_ok=True)
            # The video is encoded elsewhere, so that a failure leaves an older one as it was.
            encoded = Path(folder, f"video{path.suffix.lower()}")
            with closing(_Video(encoded)) as video:
                self._show("rgb_array", video)
            write_output(path, encoded.read_bytes())

    def record_dataset(self, dataset_id: str) -> EvaluationResult:
        import minari
        from minari.data_collector import EpisodeBuffer

        self._clock.begin("recording the dataset", 0)
        recording, codecs = _Episodes(), self._saved.agent_spec.first_codecs
        result = self._saved.play_in_turn(self._episodes, self._seed, self._greedy, self._clock, recording=recording)
        buffers = [
            EpisodeBuffer(
                number,
                episode.seed,
                None,
                batch_of(codecs.observations.space, episode.observations),
                batch_of(codecs.actions.space, episode.actions),
                episode.rewards,
                *episode.flags(),
                {},
            )
            for number, episode in enumerate(recording.episodes)
        ]
        with warnings.catch_warnings():
            # Minari warns about missing metadata, such as an author and a link.
            warnings.simplefilter("ignore", UserWarning)
            env_name = short_name(self._saved.config.env.id)
            minari.create_dataset_from_buffers(
                dataset_id,
                buffers,
                observation_space=codecs.observations.space,
                action_space=codecs.actions.space,
                algorithm_name="evopuffer PPO",
                description=f"{'Greedy' if self._greedy else 'Sampled'} episodes of {env_name}",
                jpeg_encoding=False,
            )
        return result

    def check_dataset(self, dataset_id: str) -> None:
        from minari.dataset.minari_dataset import parse_dataset_id
        from minari.storage import get_dataset_path

        if self._saved.agent_spec.is_multi_agent:
            raise ConfigError("a Minari dataset holds one agent's episodes, and this run's env has several")
        try:
            parse_dataset_id(dataset_id)
        except (ValueError, TypeError):
            raise ConfigError(
                f"the dataset '{dataset_id}' should have a Minari id, such as cartpole/winner-v0"
            ) from None
        if (path := get_dataset_path(dataset_id)).exists():
            raise ConfigError(f"the dataset '{dataset_id}' is already in {path}; give another version")

    def _show(self, mode: str, recording: Recording | None) -> None:
        episodes = min(self._episodes, MOST_SHOWN)
        try:
            self._saved.play_in_turn(episodes, self._seed, self._greedy, self._clock, None, recording, mode)
        except EnvError as error:
            if _has_no_display() and re.search("mujoco|glfw|opengl|gladLoadGL", str(error), re.IGNORECASE):
                raise EnvError(f"{error}\n{_HEADLESS_MUJOCO}") from error
            raise


@dataclass
class _Episode:
    """An episode as the policy saw it, through the wrappers. It has one more observation than it has steps."""

    seed: int
    observations: list[Any]
    actions: list[Any] = field(default_factory=list)
    rewards: list[float] = field(default_factory=list)
    is_terminated: bool = False
    is_truncated: bool = False

    def flags(self) -> tuple[list[bool], list[bool]]:
        """Return the terminations and truncations. An episode that the step cap ended counts as truncated."""
        before = [False] * (len(self.actions) - 1)
        return [*before, self.is_terminated], [*before, self.is_truncated or not self.is_terminated]


class _Episodes:
    """Gathers whole episodes. If a wrapper ends an episode at each lost life, all the lives make one."""

    has_frames = False

    def __init__(self) -> None:
        self.episodes: list[_Episode] = []
        self._next_life: Call | None = None

    def add(self, call: Call) -> None:
        if call.seed is not None:
            self.episodes.append(_Episode(call.seed, [call.outcome[0]]))
        elif not call.is_reset:
            episode = self.episodes[-1]
            # Only a further step shows that a reset was for a lost life, and not for the episode's end.
            if self._next_life:
                episode.observations[-1] = self._next_life.outcome[0]
            observation, reward, terminated, truncated = call.outcome
            episode.observations.append(observation)
            episode.actions.append(call.action)
            episode.rewards.append(scalar_reward(reward))
            episode.is_terminated, episode.is_truncated = bool(terminated), bool(truncated)
        self._next_life = call if call.is_reset and call.seed is None else None

    def drop_episode(self) -> None:
        self.episodes.pop()


class _Video:
    has_frames = True

    def __init__(self, path: Path) -> None:
        self._path = path
        self._writer: Any = None

    def add(self, call: Call) -> None:
        if call.is_reset and call.seed is None:
            return
        frame = call.frame
        if np.ndim(frame) != 3:
            raise ConfigError(f"the env cannot be rendered: render() gave a {type(frame).__name__}, not an image")
        if self._writer is None:
            self._writer = _video_writer(self._path, call.frames_per_second or 30)
        # Video codecs need even sides.
        self._writer.append_data(np.pad(frame, [(0, frame.shape[0] % 2), (0, frame.shape[1] % 2), (0, 0)], "edge"))

    def drop_episode(self) -> None:
        """Its frames stay, since they show what led to the failure."""

    def close(self) -> None:
        if self._writer is not None:
            self._writer.close()


def _video_writer(path: Path, fps: float) -> Any:
    import imageio.v2 as imageio

    options: dict[str, Any] = (
        {"duration": 1000 / fps, "loop": 0} if path.suffix == ".gif" else {"fps": fps, "macro_block_size": 2}
    )
    if path.suffix == ".webm":
        options["codec"] = "libvpx-vp9"
    return imageio.get_writer(path, **options)


def _has_no_display() -> bool:
    has_display = sys.platform != "linux" or os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY")
    return not has_display and os.environ.get("MUJOCO_GL", "glfw") == "glfw"
