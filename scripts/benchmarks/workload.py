"""The reference workload: its arithmetic, and how fast a run of it goes."""

import json
import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from evopuffer.networks.spec import PARTS, NetworkSpec

CONFIG = "reference.yaml"
CORES = 2


def flops_per_step(spec: NetworkSpec, epochs: int) -> int:
    """Count the matrix products: one pass to act and to value, and one forward and two backward in each epoch."""
    return 2 * (1 + 3 * epochs) * sum(inputs * outputs for part in PARTS for inputs, outputs in spec.layers(part))


def steady_rate(run_dir: Path) -> float:
    """Return a run's steps per second, with fitness, logs and checkpoints. The first generation is the warm-up."""
    first, *_, last = map(json.loads, (run_dir / "generations.jsonl").read_text().splitlines())
    # Steps that were only played, to top up a fitness, cost time here but are not counted.
    trained = (last["steps"] - last["evaluation_steps"]) - (first["steps"] - first["evaluation_steps"])
    return trained / (last["seconds"] - first["seconds"])


def in_a_fresh_process(measure: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(measure, *arguments).result()
