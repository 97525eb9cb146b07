"""The Python API: `train` and `load_policy`."""

import os
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path

from evopuffer.checkpoint import run_layout
from evopuffer.checkpoint.policy_file import read_policy
from evopuffer.config.loading import ConfigSource, load_config
from evopuffer.errors import EvopufferError
from evopuffer.policy.trained import Policy
from evopuffer.sources.lookup import find_source


@dataclass(frozen=True)
class Result:
    """What `train` returns. The run folder's summary.json holds the rest."""

    run_dir: Path
    winner: int
    score: float
    """The winner's mean return over fresh greedy episodes."""
    steps: int
    seconds: float


def train(config: ConfigSource, *, quiet: bool = False) -> Result:
    """Evolve a population. `config` is the path or name of a YAML file, a dict of sections, or a Config."""
    config = load_config(config)
    run_layout.check_free(config)
    source = find_source(config.env)

    # Imported here, so that bad input is refused and a policy is loaded without waiting for them.
    from threadpoolctl import threadpool_limits

    from evopuffer.report.fitness_plot import write_fitness_plot
    from evopuffer.report.run_log import RunLog
    from evopuffer.report.terminal import Terminal
    from evopuffer.training.events import Observer
    from evopuffer.training.trainer import open_trainer

    with ExitStack() as stack:
        # NumPy's products here are small: more threads would only spin, and round differently on each machine.
        stack.enter_context(threadpool_limits(1, "blas"))
        trainer = stack.enter_context(open_trainer(config, source))
        folder = run_layout.claim(config)
        # Also drawn for a run that is interrupted or fails.
        stack.callback(write_fitness_plot, folder, config.env.id)
        observers: list[Observer] = [RunLog(folder, config, source)]
        if not quiet:
            observers.append(stack.enter_context(closing(Terminal(folder, config))))
        finish = trainer.run(observers)
    return Result(folder, finish.winner.number, finish.score.mean, finish.steps, finish.seconds)


def load_policy(run_dir: str | os.PathLike[str], member: int | None = None) -> Policy:
    """The run's winner, or the member with that number as last saved. No code from the folder is run."""
    folder = Path(run_dir).expanduser()
    path = folder / (run_layout.WINNER if member is None else run_layout.member_file(member))
    if path.is_file():
        return read_policy(path)
    if not (folder / run_layout.CONFIG).is_file():
        raise EvopufferError(f"'{folder}' is not a run folder")
    saved = sorted(
        (file.stem for file in (folder / run_layout.MEMBERS).glob("*.safetensors")), key=lambda n: (len(n), n)
    )
    missing = "no winner, because it has not finished" if member is None else f"no member {member}"
    raise EvopufferError(f"the run '{folder}' has {missing}; its saved members are: {', '.join(saved) or 'none'}")
