"""Put one silent fault at a time into a copy of the project, and name a test that catches it.

It means something only while the tests pass without a fault.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]


class Fault(NamedTuple):
    file: str
    right: str
    wrong: str
    tests: str


FAULTS = {
    "advantage: a time limit is taken for a termination": Fault(
        "learners/fused/samples.py", "= values[trajectory.kinds.size :]", "= 0", "ppo/test_ppo.py"
    ),
    "advantage: the trace runs on into the next episode": Fault(
        "learners/torch/samples.py", "(self._is_real & ~steps.ended)", "self._is_real", "ppo/test_ppo.py"
    ),
    "reuse: an earlier rollout keeps its old log-probabilities": Fault(
        "learners/fused/learner.py", "._replace(log_probs=log_probs)", "", "learners/test_updates.py"
    ),
    "reuse: an LSTM carries its state into the next episode": Fault(
        "learners/torch/estimates.py", " * self._goes_on[at, None, None, None]", "", "learners/test_trunks.py"
    ),
    "critic: the actor learns from the advantages of before the fit": Fault(
        "learners/torch/learner.py", "experience.take_values(estimates)", "pass", "ppo/test_off_policy.py"
    ),
    "lstm: the fused learner's gradient flows past a restart": Fault(
        "learners/fused/lstm.py", "if follows:", "if True:", "learners/test_trunks.py"
    ),
    "pooling: the torch learner keeps a step whatever its ratio": Fault(
        "learners/torch/samples.py", "ratios.device) < self._ratios", "ratios.device) < 1", "learners/test_updates.py"
    ),
    "cost: the search maximizes it": Fault(
        "envs/episodes.py", "return self.sign * info_values", "return info_values", "report/test_own_metrics.py"
    ),
    "imitation: the actor moves before the critic is fitted": Fault(
        "learners/fused/learner.py", "batch, options.freezes_actors)", "batch)", "test_imitation.py"
    ),
    "mask: ignored when acting": Fault(
        "ppo/policy.py", "is_legal = not masked or masks[row, i]", "is_legal = True", "envs/test_masks.py"
    ),
    "mask: ignored in the update": Fault(
        "learners/fused/samples.py",
        "masks=trajectory.masks[:-1]",
        "masks=np.ones_like(trajectory.masks[:-1])",
        "envs/test_masks.py",
    ),
    "clone: a child loses its reward normalizer": Fault(
        "networks/member.py",
        "replace(self.models[group], network=network)",
        "replace(self.models[group], network=network, return_moments=None)",
        "pbt/test_evolution.py",
    ),
    "clone: a child is a copy of the member that it replaces": Fault(
        "pbt/plan.py", "parents[child.parent]", "parents[number]", "pbt/test_search.py"
    ),
    "pooling: an island learns from only one member's steps": Fault(
        "run/training.py",
        "for source in island.sources]",
        "for source in island.sources[:1]]",
        "ppo/test_off_policy.py",
    ),
    "pooling: critics are averaged too": Fault(
        "pbt/recombination.py",
        "in networks[0].weights if not is_critics_own(name)",
        "in networks[0].weights",
        "pbt/test_search.py",
    ),
    "selection: evidence is forgotten after each generation": Fault(
        "pbt/search.py", "evidence[number] += (1", "evidence[number] = (1", "pbt/test_search.py"
    ),
    "challenger: it plays other episodes than the older island": Fault(
        "run/training.py", "search.counterpart(member.number)", "member.number", "pbt/test_recipe_runs.py"
    ),
    "magnet: it pushes the policy away": Fault(
        "learners/fused/learner.py", "-= settings.magnet_coef", "+= settings.magnet_coef", "learners/test_updates.py"
    ),
    "ranges: an episode from before a move counts for the new end": Fault(
        "run/training.py", "is_outdated[:] = True", "is_outdated[:] = False", "curriculum/test_ranges.py"
    ),
    "replay: a truncated step bootstraps from the next episode's first observation": Fault(
        "ppo/replay.py",
        "= trajectory.final_observations",
        "*= 1",
        "learners/test_q_critic.py",
    ),
    "replay: a resume loses the oldest steps": Fault(
        "storage/replay_files.py", "max(saved.start - end, 0)", "100", "pbt/test_q_critic_runs.py"
    ),
    "gate: it passes on the mean, and not on the bound": Fault(
        "curriculum/gate.py", "and bound >= threshold", "and mean >= threshold", "curriculum/test_gate.py"
    ),
    "gate: a child keeps the evidence of the member that it replaces": Fault(
        "curriculum/gate.py", '"evidence": evidence', '"evidence": self.evidence', "curriculum/test_gate.py"
    ),
    "challenger: new weights are dropped while they gain on a stalled island": Fault(
        "pbt/islands.py", "return half > 0 and", "return half < 0 and", "pbt/test_recipes.py"
    ),
    "constraint: a running total is carried into the next episode": Fault(
        "ppo/penalties.py", " * ~ended[:, None]", "", "run/test_constraints.py"
    ),
    "constraint: a device env's penalties count as its own rare rewards": Fault(
        "learners/torch/collect.py", "return not self.penalties", "return True", "run/test_constraints.py"
    ),
    "validation: the worst checkpoints are kept": Fault(
        "run/validation.py", "(one.violation, -one.mean)", "(one.violation, one.mean)", "run/test_validation.py"
    ),
    "env genes: every island trains on the config's values": Fault(
        "run/training.py", "[own_island.env_genes for", "[{} for", "run/test_env_genes.py"
    ),
    "rewards: an episode's last step is centred as any other": Fault(
        "ppo/rewards.py", "np.where(ended, end_offset, step_offset)", "step_offset", "ppo/test_rewards.py"
    ),
}


def catcher(copy: Path, fault: Fault) -> str | None:
    path = copy / "evopuffer" / fault.file
    source = path.read_text()
    if source.count(fault.right) != 1:
        raise SystemExit(f"{fault.file} no longer has `{fault.right}` exactly once")
    path.write_text(source.replace(fault.right, fault.wrong))
    command = [sys.executable, "-B", "-m", "pytest", "--exitfirst", "--quiet", f"tests/{fault.tests}"]
    environment = os.environ | {"PYTHONPATH": str(copy), "NUMBA_CACHE_DIR": str(copy / "cache")}
    printed = subprocess.run(command, cwd=copy, env=environment, capture_output=True, text=True, check=False).stdout
    path.write_text(source)
    return next(iter(re.findall(r"^FAILED (\S+)", printed, re.MULTILINE)), None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", help="plant only the faults whose titles begin with one of these")
    kinds = tuple(parser.parse_args().kinds or [""])
    missed = 0
    with tempfile.TemporaryDirectory() as folder:
        for name in ("evopuffer", "envs", "configs", "scripts", "tests"):
            shutil.copytree(ROOT / name, Path(folder, name), ignore=shutil.ignore_patterns("__pycache__"))
        shutil.copy(ROOT / "pyproject.toml", folder)
        for title in (title for title in FAULTS if title.startswith(kinds)):
            test = catcher(Path(folder), FAULTS[title])
            missed += test is None
            print(f"{title}\n    {test or 'NO TEST FAILED'}", flush=True)
    sys.exit(missed)


if __name__ == "__main__":
    main()
