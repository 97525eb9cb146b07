"""The lifetime of one Gymnasium or PettingZoo env: building it, starting its episodes and stages, and closing it."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol, cast

from evopuffer import seeding
from evopuffer.config.curriculum import Stage
from evopuffer.config.genes import EnvGeneValues
from evopuffer.envs.adapters.stages import StageDraws
from evopuffer.envs.buffers import EpisodeMix, StageEnv, close_env
from evopuffer.envs.wrappers.chain import RawRewards
from evopuffer.seeding import EnvStream, env_generator


class Built(NamedTuple):
    env: Any
    """The env's `reset` returns an observation and an info, or a dict of each by agent."""
    raw: Any
    """If wrappers may change the rewards, `raw.take()` returns the rewards from below them. Otherwise this is None."""
    draws: StageDraws | None


class Builder(Protocol):
    def build(self, index: int, stage: Stage | None, genes: EnvGeneValues) -> Built: ...


class EnvCopy:
    """Holds one env, which is built at the first start, so that a row that is never used costs nothing."""

    variant = 0
    """That of the current episode. See `Buffers.variant_odds`."""

    def __init__(self, adapter: Builder, index: int) -> None:
        self.env: Any = None
        self.raw: Any = None
        self._adapter, self._index = adapter, index
        self._genes: EnvGeneValues = {}

    def start(self, seed: int, stage: int, mix: EpisodeMix, genes: EnvGeneValues) -> tuple[Any, Any]:
        self._take_genes(genes)
        if self.env is None:
            self.env, self.raw, _ = self._adapter.build(self._index, None, genes)
        return self._reset_with_seed(seed)

    def next_episode(self) -> tuple[Any, Any, bool]:
        """Reset, and also return whether the env under the wrappers restarted, which it does not after a lost life."""
        resets = self.raw.resets if self._may_have_lives else 0
        observation, info = self.env.reset()
        return observation, info, not self._may_have_lives or self.raw.resets > resets

    def close(self) -> None:
        env, self.env = self.env, None
        if env is not None:
            close_env(env)

    @property
    def _may_have_lives(self) -> bool:
        return isinstance(self.raw, RawRewards)

    def _take_genes(self, genes: EnvGeneValues) -> None:
        if genes != self._genes:
            self.close()
            self._genes = genes

    def _reset_with_seed(self, seed: int) -> tuple[Any, Any]:
        if self.raw:
            self.raw.take()
        return self.env.reset(seed=seed)


class _Episode(NamedTuple):
    variant: int
    builder: Builder
    stage: Stage


class StagedCopy(EnvCopy):
    """An env copy under a curriculum. It plays the current stage, and in some episodes a variant of it."""

    def __init__(self, stage_envs: Sequence[StageEnv], index: int) -> None:
        self._stage_envs = stage_envs
        self._builders = [cast(Builder, stage_env.adapter) for stage_env in stage_envs]
        super().__init__(self._builders[0], index)

    def start(self, seed: int, stage: int, mix: EpisodeMix, genes: EnvGeneValues) -> tuple[Any, Any]:
        self._take_genes(genes)
        self._rng = env_generator(seed, EnvStream.REVIEWS)
        self._stage, self._mix, self._credit = stage, mix, self._rng.random()
        return self._start(self._draw_episode(), seed)

    def next_episode(self) -> tuple[Any, Any, bool]:
        previous_stage, credit = self._draws.stage, self._credit
        episode = self._draw_episode()
        if self._can_reuse_env(episode):
            self._draws.stage = episode.stage
            observation, info, has_restarted = super().next_episode()
            if has_restarted:
                self.variant = episode.variant
            else:
                self._draws.stage, self._credit = previous_stage, credit
            return observation, info, has_restarted
        # Only a reset shows whether the episode is over, or just a life.
        if self._may_have_lives and not (outcome := super().next_episode())[2]:
            self._credit = credit
            return outcome
        return *self._start(episode, int(seeding.env_seeds(self._rng, 1)[0])), True

    def _draw_episode(self) -> _Episode:
        odds, names, ranges = self._mix
        # Variants are spaced evenly, so that no env keeps its generation waiting for an episode that gives a fitness.
        self._credit += odds.sum()
        is_variant = self._credit >= 1
        self._credit -= is_variant
        drawn = int(self._rng.choice(len(odds), p=odds / odds.sum())) if is_variant else -1
        variant = drawn + 1
        if not names:
            number = drawn if variant else self._stage
            return _Episode(variant, self._builders[number], self._stage_envs[number].stage)
        ends = ranges.copy()
        if variant:
            ends[drawn // 2] = ranges.flat[drawn]
        stage = self._stage_envs[0].stage.with_ranges(dict(zip(names, ends.tolist(), strict=True)))
        return _Episode(variant, self._builders[0], stage)

    def _can_reuse_env(self, episode: _Episode) -> bool:
        """A parameter that a stage does not name must have its default value, which only a new env is sure to have."""
        same_build = self.env is not None and episode.builder is self._adapter
        return same_build and self._draws.stage.parameters.keys() <= episode.stage.parameters.keys()

    def _start(self, episode: _Episode, seed: int) -> tuple[Any, Any]:
        if not self._can_reuse_env(episode):
            # The old env is closed first, because the new one gets the same index, and with it perhaps the same port.
            self.close()
            self._adapter = episode.builder
            self.env, self.raw, draws = self._adapter.build(self._index, episode.stage, self._genes)
            assert draws is not None
            self._draws: StageDraws = draws
        self._draws.stage, self.variant = episode.stage, episode.variant
        return self._reset_with_seed(seed)
