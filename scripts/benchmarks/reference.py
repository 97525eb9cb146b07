"""Steps per second on the reference workload, beside other libraries and the limits, all in the same run.

All get two cores, and none is timed while it starts up. Run it on an idle machine.
"""

import argparse
import statistics
import tempfile
from pathlib import Path

import peers
from workload import CONFIG, CORES, flops_per_step, in_a_fresh_process, steady_rate

import evopuffer
from evopuffer.callbacks import Generation
from evopuffer.config.loading import load_config
from evopuffer.envs.lookup import find_adapters
from evopuffer.networks.spec import templates_for


def _workload(env_id: str, engine: str, steps: int, folder: str) -> evopuffer.Config:
    train = {"engine": engine, "device": "cpu", "threads": CORES, "total_steps": steps, "run_dir": folder}
    return load_config(CONFIG, {("env", "id"): env_id} | {("train", key): value for key, value in train.items()})


def native(engine: str, steps: int) -> float:
    with tempfile.TemporaryDirectory() as folder:
        return steady_rate(evopuffer.train(_workload("native/cartpole", engine, steps, folder), quiet=True).run_dir)


def cartpole() -> dict[str, float]:
    config = load_config(CONFIG)
    (template,) = templates_for(config.network, find_adapters(config).training.agent_spec).values()
    with peers.every_core() as rate:
        return {
            "Stable-Baselines3": rate(peers.sb3, "CartPole-v1", 80_000),
            "fused engine": in_a_fresh_process(native, "fused", 4_000_000),
            "stacked engine": in_a_fresh_process(native, "stacked", 800_000),
            "AgileRL": rate(peers.agilerl, "CartPole-v1", 40_960),
            "sgemm limit": rate(peers.sgemm_flops, 100) / flops_per_step(template.spec, config.ppo.epochs),
        }


def acrobot() -> dict[str, float]:
    """The workload's second and third generations. The contenders take turns, since a shared machine's speed can
    halve from one second to the next. A trainer's clock stands still between its calls.
    """
    env_id, whole, turns = "Acrobot-v1", load_config(CONFIG), []
    with tempfile.TemporaryDirectory() as folder, peers.every_core() as rate:
        with evopuffer.Trainer(_workload(env_id, "fused", whole.train.total_steps, folder), quiet=True) as trainer:
            generation: Generation | None = next(trainer.generations())
            while not generation or generation.number < 3:
                turns.append([rate(peers.sb3, env_id, whole.rollout_steps), rate(peers.raw_env, env_id, 0.5)])
                trainer.collect()
                trainer.update()
                generation = trainer.log()
        theirs, raw = map(statistics.harmonic_mean, zip(*turns, strict=True))
        return {"Stable-Baselines3": theirs, "fused engine": steady_rate(Path(folder)), "the env alone": raw}


# A round of each, with about ten seconds of work for every contender. Ratios are to the first, and shares of the last.
CONTESTS = {"cartpole": cartpole, "acrobot": acrobot}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("contests", nargs="*", help=f"some of: {', '.join(CONTESTS)}")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    for title in options.contests or CONTESTS:
        rounds = [CONTESTS[title]() for _ in range(options.rounds)]
        first, *_, last = rounds[0]
        print(f"\n{title:18} {'steps/s':>9} {'ratio':>6} {'share':>6}  ratio and share in each round")
        for name in rounds[0]:
            figures = [(rates[name], rates[name] / rates[first], rates[name] / rates[last]) for rates in rounds]
            rate, ratio, share = map(statistics.median, zip(*figures, strict=True))
            by_round = ", ".join(f"{ratio:.2f} {share:.0%}" for _, ratio, share in figures)
            print(f"{name:18} {rate:9,.0f} {ratio:6.2f} {share:6.0%}  {by_round}", flush=True)


if __name__ == "__main__":
    main()
