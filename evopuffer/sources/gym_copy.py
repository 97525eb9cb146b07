"""One copy of a Gymnasium env, from episode to episode and from stage to stage."""

from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np

from evopuffer import seeding
from evopuffer.config.curriculum import Stage
from evopuffer.sources.batch import Lesson, PlainSource
from evopuffer.sources.stages.setting import StageSetter
from evopuffer.sources.wrappers.chain import layers
from evopuffer.sources.wrappers.raw_rewards import RawRewards

Layer = TypeVar("Layer")
# Keeps the draws apart from others that start from the same seed.
_REVIEWS = 2


class GymCopy:
    """The env is built at the first start, so a row that is never used costs nothing."""

    is_reviewing = False
    """Whether the episode in flight is from an earlier stage."""

    def __init__(self, source: PlainSource, index: int) -> None:
        self.env: Any = None
        self.raw: RawRewards | None = None
        self._source, self._index = source, index

    def start(self, seed: int, stage: int, review_share: float) -> tuple[Any, Any]:
        if self.env is None:
            self._build(self._source, None)
        return self._seeded(seed)

    def next_episode(self) -> tuple[Any, Any, bool]:
        """Also whether the env under the wrappers has started anew, which it has not after a mere lost life."""
        resets = self.raw.resets if self.raw else 0
        observation, info = self.env.reset()
        return observation, info, self.raw is None or self.raw.resets > resets

    def close(self) -> None:
        env, self.env = self.env, None
        if env is not None:
            env.close()

    def _build(self, source: PlainSource, stage: Stage | None) -> None:
        # Closed first: the new env gets the same index, and with it perhaps the same port.
        self.close()
        self._source, self.env = source, source.make_env(self._index, stage)
        self.raw = self._layer(RawRewards)

    def _seeded(self, seed: int) -> tuple[Any, Any]:
        if self.raw:
            self.raw.take_reward()
        return self.env.reset(seed=seed)

    def _layer(self, kind: type[Layer]) -> Layer | None:
        return next((layer for layer in layers(self.env) if isinstance(layer, kind)), None)


class StagedCopy(GymCopy):
    def __init__(self, lessons: Sequence[Lesson], index: int) -> None:
        super().__init__(lessons[0].source, index)
        self._lessons = lessons

    def start(self, seed: int, stage: int, review_share: float) -> tuple[Any, Any]:
        self._rng, self._stage, self._share = np.random.default_rng([seed, _REVIEWS]), stage, review_share
        return self._start_on(self._draw(), seed)

    def next_episode(self) -> tuple[Any, Any, bool]:
        number, playing = self._draw(), self._setter.stage
        if self._serves(self._lessons[number]):
            self._setter.stage = self._lessons[number].stage
            observation, info, is_new = super().next_episode()
            if is_new:
                self.is_reviewing = number != self._stage
            else:
                self._setter.stage = playing
            return observation, info, is_new
        # Only a reset shows whether the episode is over, or just a life.
        if self.raw and not (outcome := super().next_episode())[2]:
            return outcome
        return *self._start_on(number, int(seeding.env_seeds(self._rng, 1)[0])), True

    def _draw(self) -> int:
        reviews = self._stage and self._rng.random() < self._share
        return int(self._rng.integers(self._stage)) if reviews else self._stage

    def _serves(self, lesson: Lesson) -> bool:
        """A parameter that a stage does not name has the env's own value, which only a new env is sure to have."""
        is_alike = self.env is not None and lesson.source is self._source
        return is_alike and self._setter.stage.parameters.keys() <= lesson.stage.parameters.keys()

    def _start_on(self, number: int, seed: int) -> tuple[Any, Any]:
        lesson = self._lessons[number]
        if not self._serves(lesson):
            self._build(lesson.source, lesson.stage)
            setter = self._layer(StageSetter)
            assert setter is not None
            self._setter: StageSetter = setter
        self._setter.stage, self.is_reviewing = lesson.stage, number != self._stage
        return self._seeded(seed)
