"""Shows a policy's episodes, or records them as a video or a Minari dataset."""

import importlib.util
import tempfile
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from evopuffer.config.schema import Config
from evopuffer.envs.adapters.pettingzoo import fixed_opponent
from evopuffer.envs.spaces.agents import AgentSpec
from evopuffer.envs.spaces.structure import batch_of
from evopuffer.errors import ConfigError
from evopuffer.networks.policy import Policy
from evopuffer.ppo.evaluate import EvaluationResult
from evopuffer.run.checkpoint.files import write_output, writing
from evopuffer.run.episode_runner import EpisodeRunner, as_env_error, result_of

MOST_SHOWN = 3
_VIDEO_PACKAGES = {".gif": ["imageio"], ".mp4": ["imageio", "imageio_ffmpeg"], ".webm": ["imageio", "imageio_ffmpeg"]}


class Recorder:
    """Shows episodes, or saves a video or a dataset. The seeds are fixed, so episode i is the same in all of them."""

    def __init__(
        self, policy: Policy, agent_spec: AgentSpec, config: Config, seeds: Sequence[int], greedy: bool
    ) -> None:
        self._policy, self._agent_spec, self._config, self._greedy = policy, agent_spec, config, greedy
        self._seeds = seeds

    def render(self) -> None:
        with closing(self._env("human")) as env:
            self._show(env, lambda _: None)

    def record_video(self, path: Path) -> None:
        if (packages := _VIDEO_PACKAGES.get(path.suffix.lower())) is None:
            raise ConfigError(f"the video '{path}' should end in {', '.join(_VIDEO_PACKAGES)}")
        if not all(map(importlib.util.find_spec, packages)):
            raise ConfigError('a video needs more packages; run: pip install "imageio[ffmpeg]"')
        with closing(self._env("rgb_array")) as env, _video(path, env.metadata.get("render_fps") or 30) as add:
            self._show(env, lambda shown_env: add(shown_env.render()))

    def collect(self, dataset_id: str) -> EvaluationResult:
        import minari
        from minari.data_collector import EpisodeBuffer

        self._check_dataset(dataset_id)
        with closing(self._policy.make_env()) as env, as_env_error():
            runner = EpisodeRunner(self._policy, self._agent_spec, self._config, env, self._greedy)
            episodes = [runner.episode(seed, keeps_steps=True) for seed in self._seeds]
            observation_space, action_space = env.observation_space, env.action_space
        buffers = [
            EpisodeBuffer(
                number,
                episode.seed,
                None,
                batch_of(observation_space, episode.observations),
                batch_of(action_space, episode.actions),
                episode.rewards,
                episode.terminations,
                episode.truncations,
                {},
            )
            for number, episode in enumerate(episodes)
        ]
        with warnings.catch_warnings():
            # Minari warns about missing metadata, such as an author and a link.
            warnings.simplefilter("ignore", UserWarning)
            description = f"{'Greedy' if self._greedy else 'Sampled'} episodes of {self._config.env.id}"
            minari.create_dataset_from_buffers(
                dataset_id,
                buffers,
                observation_space=observation_space,
                action_space=action_space,
                algorithm_name="evopuffer PPO",
                description=description,
                jpeg_encoding=False,
            )
        return result_of(episodes)

    def _check_dataset(self, dataset_id: str) -> None:
        from minari.dataset.minari_dataset import parse_dataset_id
        from minari.storage import get_dataset_path

        if self._agent_spec.is_multi_agent:
            raise ConfigError("a Minari dataset holds one agent's episodes, and this run's env has several")
        try:
            parse_dataset_id(dataset_id)
        except (ValueError, TypeError):
            raise ConfigError(
                f"the dataset '{dataset_id}' should have a Minari id, such as cartpole/winner-v0"
            ) from None
        if (path := get_dataset_path(dataset_id)).exists():
            raise ConfigError(f"the dataset '{dataset_id}' is already in {path}; give another version")

    def _env(self, mode: str) -> Any:
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("error", ".*not in the possible render_modes")
                return self._policy.make_env(render_mode=mode)
        except ConfigError as error:
            raise ConfigError(f"the env cannot be rendered: {error}") from error

    def _show(self, env: Any, show: Callable[[Any], None]) -> None:
        runner = EpisodeRunner(self._policy, self._agent_spec, self._config, env, self._greedy, show)
        opponent = fixed_opponent(self._config.agents)
        with as_env_error():
            for number, seed in enumerate(self._seeds[:MOST_SHOWN]):
                if self._agent_spec.is_multi_agent:
                    runner.multi_agent_episode(seed, number % self._agent_spec.team_count, opponent)
                else:
                    runner.episode(seed, keeps_steps=False)


@contextmanager
def _video(path: Path, fps: float) -> Iterator[Callable[[Any], None]]:
    """The video is encoded in a temporary folder, so that a failure leaves an older one as it was."""
    import imageio.v2 as imageio

    def add(frame: Any) -> None:
        if np.ndim(frame) != 3:
            raise ConfigError(f"the env cannot be rendered: render() gave a {type(frame).__name__}, not an image")
        # Video codecs need even sides.
        writer.append_data(np.pad(frame, [(0, frame.shape[0] % 2), (0, frame.shape[1] % 2), (0, 0)], "edge"))

    suffix = path.suffix.lower()
    options: dict[str, Any] = (
        {"duration": 1000 / fps, "loop": 0} if suffix == ".gif" else {"fps": fps, "macro_block_size": 2}
    )
    if suffix == ".webm":
        options["codec"] = "libvpx-vp9"
    with writing(path), tempfile.TemporaryDirectory() as folder:
        path.parent.mkdir(parents=True, exist_ok=True)
        encoded = Path(folder, f"video{suffix}")
        with imageio.get_writer(encoded, **options) as writer:
            yield add
        write_output(path, encoded.read_bytes())
