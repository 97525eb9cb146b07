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
        "ppo/advantages.py", "= values[trajectory.kinds.size :]", "= 0", "ppo/test_ppo.py"
    ),
    "advantage: the trace runs on into the next episode": Fault(
        "ppo/advantages.py", "td_error if ended[t, n] else", "td_error if False else", "ppo/test_ppo.py"
    ),
    "reuse: an earlier rollout keeps its old log-probabilities": Fault(
        "ppo/off_policy.py", "._replace(log_probs=log_probs)", "", "ppo/test_off_policy.py"
    ),
    "reuse: an LSTM carries its state into the next episode": Fault(
        "ppo/off_policy.py", "trajectory.ended[t - 1] | ", "", "learners/test_trunks.py"
    ),
    "critic: the actor learns from the advantages of before the fit": Fault(
        "ppo/update.py", "source.update(with_present_values(policy, frames, stale))", "pass", "ppo/test_off_policy.py"
    ),
    "lstm: the fused engine's gradient flows past a restart": Fault(
        "learners/fused/lstm.py", "if follows:", "if True:", "learners/test_trunks.py"
    ),
    "sharing: on a device, a step counts in full whatever its ratio": Fault(
        "ppo/device/samples.py",
        "copy_(self._ratios.mT.flatten())",
        "copy_(self._ratios.mT.flatten() > 0)",
        "device/test_update.py",
    ),
    "cost: the search maximizes it": Fault(
        "envs/episodes.py", "return self.sign * info_values", "return info_values", "report/test_own_metrics.py"
    ),
    "imitation: the actor moves before the critic is fitted": Fault(
        "ppo/update.py", "fit_critics if freezes_actors else", "fit_critics if False else", "test_imitation.py"
    ),
    "mask: ignored when acting": Fault(
        "ppo/policy.py", "is_legal = not masked or masks[row, i]", "is_legal = True", "envs/test_masks.py"
    ),
    "mask: ignored in the update": Fault(
        "ppo/advantages.py",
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
        "pbt/strategy.py", "parents[child_plan.parent]", "parents[number]", "pbt/test_pooled.py"
    ),
    "pooling: a member's normalizers and reuse see only its own steps": Fault(
        "ppo/update.py", "pooled[p] if pooled else rollout", "rollout", "ppo/test_off_policy.py"
    ),
    "pooling: critics are averaged too": Fault(
        "pbt/recombination.py", "in first.weights if not is_critics_own(name)", "in first.weights", "pbt/test_pooled.py"
    ),
    "selection: evidence is forgotten after each generation": Fault(
        "pbt/pooled.py", "search.evidence[number] += (1", "search.evidence[number] = (1", "pbt/test_pooled.py"
    ),
    "gate: it passes on the mean, and not on the bound": Fault(
        "curriculum.py", "and bound >= threshold", "and mean >= threshold", "test_curriculum.py"
    ),
    "gate: a child keeps the evidence of the member that it replaces": Fault(
        "curriculum.py", '"evidence": evidence', '"evidence": self.evidence', "test_curriculum.py"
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
    argparse.ArgumentParser(description=__doc__).parse_args()
    missed = 0
    with tempfile.TemporaryDirectory() as folder:
        for name in ("evopuffer", "envs", "configs", "scripts", "tests"):
            shutil.copytree(ROOT / name, Path(folder, name), ignore=shutil.ignore_patterns("__pycache__"))
        shutil.copy(ROOT / "pyproject.toml", folder)
        for title, fault in FAULTS.items():
            test = catcher(Path(folder), fault)
            missed += test is None
            print(f"{title}\n    {test or 'NO TEST FAILED'}", flush=True)
    sys.exit(missed)


if __name__ == "__main__":
    main()
