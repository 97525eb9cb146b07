"""Trying every stage before training, so that none fails when it is reached."""

from collections.abc import Iterator

import numpy as np

from evopuffer.config.schema import Config
from evopuffer.errors import ConfigError
from evopuffer.rollout.checking import check_outputs
from evopuffer.rollout.episodes import Scoring, scorings_of
from evopuffer.sources.batch import IDLE, Lesson
from evopuffer.sources.lookup import Sources
from evopuffer.sources.stages.source import StagedSource, in_stage
from evopuffer.vector.random_play import RandomPlay, random_play

# An episode that is longer than this is left for training to find fault with.
_MOST_STEPS = 1000


def try_stages(config: Config, sources: Sources, index: int = 0) -> None:
    """Each stage is reset and stepped, at both ends of its ranges. `index` is that of an env that is not open."""
    scorings = [scoring for scoring in scorings_of(config) if scoring.info_key]
    if scorings and not sources.training.has_info:
        raise ConfigError(f"{scorings[0].setting} is '{scorings[0].info_key}', but a native env gives no info")
    keys = tuple(str(scoring.info_key) for scoring in scorings)
    for source in dict.fromkeys([sources.training, sources.evaluation]):
        if not isinstance(source, StagedSource):
            continue
        numbers, lessons = zip(*_extremes(source), strict=True)
        seen = set()
        with random_play(
            StagedSource(lessons, None), 1, config.env.timeout, first_index=index, info_keys=keys, starts=False
        ) as play:
            for place, (number, lesson) in enumerate(zip(numbers, lessons, strict=True)):
                with in_stage(number):
                    play.start(place)
                    _play(play, lesson, [] if lesson.source in seen else scorings)
                seen.add(lesson.source)


def _extremes(source: StagedSource) -> Iterator[tuple[int, Lesson]]:
    for number, lesson in enumerate(source.lessons):
        for end in (0, 1) if lesson.stage.has_ranges else (0,):
            yield number, lesson._replace(stage=lesson.stage.at_end(end))


def _play(play: RandomPlay, lesson: Lesson, scorings: list[Scoring]) -> None:
    """One step, or as much of an episode as it takes to see each entry of `info`."""
    buffers, rows = play.buffers, np.arange(play.buffers.shape.rows)
    for _ in range(_MOST_STEPS):
        check_outputs(rows, buffers, lesson.source.roster)
        is_real, own = (buffers.kinds < IDLE).any(), slice(lesson.source.roster.size)
        play.run(1)
        scorings = [each for each in scorings if not is_real or np.isnan(buffers.reported[own, each.column]).all()]
        if not scorings:
            return
        if buffers.raw_ended[0]:
            raise scorings[0].missing("ended")
