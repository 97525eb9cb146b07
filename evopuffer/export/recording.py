"""Play a policy one step at a time on its own env, to show or record episodes, or to compare it with a baseline."""

import copy
import importlib.util
import tempfile
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from evopuffer import seeding
from evopuffer.config.schema import Config
from evopuffer.envs.adapters.masks import read_mask
from evopuffer.envs.adapters.pettingzoo import fixed_opponent
from evopuffer.envs.buffers import reported_value
from evopuffer.envs.episodes import Scoring, evaluation_scorings
from evopuffer.envs.failures import cause_of, scalar_reward
from evopuffer.envs.rules import Rule
from evopuffer.envs.spaces.actions import MASK_METHOD, forced_action
from evopuffer.envs.spaces.agents import AgentSpec
from evopuffer.envs.spaces.structure import batch_of
from evopuffer.envs.wrappers.chain import RawRewards, layer_of
from evopuffer.errors import ConfigError, EnvError, EvopufferError
from evopuffer.networks.policy import Policy
from evopuffer.ppo.evaluate import EvaluationResult
from evopuffer.run.budget import episode_cap
from evopuffer.run.checkpoint.files import write_output, writing
from evopuffer.seeding import Stream

MOST_SHOWN = 3
_VIDEO_PACKAGES = {".gif": ["imageio"], ".mp4": ["imageio", "imageio_ffmpeg"], ".webm": ["imageio", "imageio_ffmpeg"]}


@dataclass
class RecordedEpisode:
    """An episode as the policy saw it, through the wrappers. It has one more observation than it has steps."""

    seed: int
    observations: list[Any]
    actions: list[Any] = field(default_factory=list)
    rewards: list[float] = field(default_factory=list)
    terminations: list[bool] = field(default_factory=list)
    truncations: list[bool] = field(default_factory=list)
    raw_return: float = 0.0
    is_capped: bool = False
    info: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Replayer:
    policy: Policy
    agent_spec: AgentSpec
    env: Any
    greedy: bool
    cap: int
    show: Callable[[Any], None]
    """This is called with the env after the first reset, and after every step."""
    logged: Sequence[Scoring]

    def episode(self, seed: int, keeps_steps: bool, baseline: Rule | None = None) -> RecordedEpisode:
        """Play a whole episode. If a wrapper ends an episode at each lost life, play through all the lives."""
        env = self.env
        observation, info = env.reset(seed=seed)
        raw_rewards = layer_of(env, RawRewards)
        has_mask_method = self.agent_spec.first_codecs.mask_origin == "method"
        trajectory = RecordedEpisode(seed, [copy.deepcopy(observation)])
        self.policy.reset(seed)
        self.show(env)
        rng = seeding.env_generator(seed, seeding.EnvStream.OPPONENT)
        info_values = [np.array(np.nan)] * len(self.logged)
        for step in range(1, self.cap + 1):
            mask = env.get_wrapper_attr(MASK_METHOD)() if has_mask_method else None
            if baseline:
                action = self._baseline_action(baseline, observation, mask, {"info": info, "env": env, "rng": rng})
            else:
                action = self.policy.act(observation, mask, self.greedy, info=info)
            observation, reward, terminated, truncated, info = env.step(action)
            for i, scoring in enumerate(self.logged):
                value = np.array(reported_value(info, str(scoring.info_key)))
                info_values[i] = scoring.accumulate(info_values[i], value)
            trajectory.raw_return += raw_rewards.take() if raw_rewards else scalar_reward(reward)
            next_obs = copy.deepcopy(observation) if keeps_steps else None
            is_over = terminated or truncated
            self.show(env)
            if is_over and raw_rewards:
                resets = raw_rewards.resets
                observation, info = env.reset()
                is_over, next_obs = (
                    (True, next_obs) if raw_rewards.resets > resets else (False, copy.deepcopy(observation))
                )
                self.policy.reset()
            trajectory.is_capped = step == self.cap and not is_over
            if keeps_steps:
                trajectory.observations.append(next_obs)
                trajectory.actions.append(action)
                trajectory.rewards.append(scalar_reward(reward))
                trajectory.terminations.append(bool(terminated and is_over))
                trajectory.truncations.append(bool(truncated and is_over) or trajectory.is_capped)
            if is_over:
                break
        trajectory.info = {str(scoring.info_key): float(info_values[i]) for i, scoring in enumerate(self.logged)}
        return trajectory

    def _baseline_action(self, baseline: Rule, observation: Any, mask: Any, context: dict[str, Any]) -> Any:
        codecs, info = self.agent_spec.first_codecs, context["info"]
        if (forced := forced_action(info)) is not None:
            return forced
        legal = read_mask(codecs, observation, info, lambda: mask) if codecs.mask_size else None
        return baseline.act(codecs.actions, observation, legal, context)

    def multi_agent_episode(self, seed: int, own_team: int, opponent: Rule) -> None:
        # The import is lazy, because it loads PettingZoo.
        from evopuffer.envs.adapters.turns import as_multi_agent_env

        env = as_multi_agent_env(self.env)
        rng = seeding.env_generator(seed, seeding.EnvStream.OPPONENT)
        agent_spec = self.agent_spec
        rivals = {agent for agent, team in zip(agent_spec.agents, agent_spec.teams, strict=False) if team != own_team}
        observations, infos = env.reset(seed)
        self.policy.reset(seed)
        self.show(env.env)
        for _ in range(self.cap):
            own_observations = {agent: obs for agent, obs in observations.items() if str(agent) not in rivals}
            actions = self.policy.act(own_observations, deterministic=self.greedy, info=infos)
            for agent in (agent for agent in observations if agent not in own_observations):
                codecs = agent_spec.codecs[agent_spec.agents[str(agent)]]
                info = infos.get(agent) or {}
                mask = read_mask(codecs, observations[agent], info, list) if codecs.mask_size else None
                arguments = {"agent": agent, "info": info, "env": env.env, "rng": rng}
                actions[agent] = opponent.act(codecs.actions, observations[agent], mask, arguments)
            observations, infos, _, terminated, truncated, is_over = env.step(actions)
            self.policy.reset(agents=[*terminated, *truncated])
            self.show(env.env)
            if is_over:
                return


class Recorder:
    """Shows episodes, or saves a video or a dataset. The seeds are fixed, so episode i is the same in all of them."""

    def __init__(
        self, policy: Policy, agent_spec: AgentSpec, config: Config, episodes: int, seed: int, greedy: bool
    ) -> None:
        self._policy, self._agent_spec, self._config, self._greedy = policy, agent_spec, config, greedy
        self._seeds = seeding.env_seeds(seeding.generator(seed, Stream.RECORD), episodes).tolist()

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

    def score(self, baseline: Rule | None = None) -> EvaluationResult:
        """Play every episode with the policy, or with a baseline in its place."""
        with closing(self._policy.make_env()) as env, _as_env_error("played"):
            replayer = self._replayer(env, lambda _: None)
            return _result_of([replayer.episode(seed, False, baseline) for seed in self._seeds])

    def collect(self, dataset_id: str) -> EvaluationResult:
        import minari
        from minari.data_collector import EpisodeBuffer

        self._check_dataset(dataset_id)
        with closing(self._policy.make_env()) as env, _as_env_error():
            replayer = self._replayer(env, lambda _: None)
            episodes: Sequence[RecordedEpisode] = [replayer.episode(seed, keeps_steps=True) for seed in self._seeds]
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
        return _result_of(episodes)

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

    def _replayer(self, env: Any, show: Callable[[Any], None]) -> Replayer:
        cap = episode_cap(self._config, getattr(getattr(env, "spec", None), "max_episode_steps", None))
        return Replayer(
            self._policy, self._agent_spec, env, self._greedy, cap, show, evaluation_scorings(self._config)[1:]
        )

    def _show(self, env: Any, show: Callable[[Any], None]) -> None:
        replayer = self._replayer(env, show)
        opponent = fixed_opponent(self._config.agents)
        with _as_env_error():
            for number, seed in enumerate(self._seeds[:MOST_SHOWN]):
                if self._agent_spec.is_multi_agent:
                    replayer.multi_agent_episode(seed, number % self._agent_spec.team_count, opponent)
                else:
                    replayer.episode(seed, keeps_steps=False)


def _result_of(episodes: Sequence[RecordedEpisode]) -> EvaluationResult:
    info = {key: [episode.info[key] for episode in episodes] for key in episodes[0].info}
    capped = sum(episode.is_capped for episode in episodes)
    return EvaluationResult([episode.raw_return for episode in episodes], capped=capped, info=info)


@contextmanager
def _as_env_error(verb: str = "recorded") -> Iterator[None]:
    try:
        yield
    except EvopufferError:
        raise
    except Exception as error:
        raise EnvError(f"an episode could not be {verb}: {cause_of(error)}") from error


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
