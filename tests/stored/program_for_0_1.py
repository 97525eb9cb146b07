"""A program that was written for release 0.1, and ran on it. It must never be edited to suit a later release."""

import json
import subprocess
import sys

import gymnasium

import evopuffer
from evopuffer.callbacks import Callback, Control, Episode, Generation, MemberState, Update

config = {
    "env": {"id": "CartPole-v1", "num_envs": 4, "workers": 0, "kwargs": {"max_episode_steps": 30}},
    "population": {"size": 4, "final_size": 2},
    "network": {"hidden": [16, 16], "activation": "relu"},
    "ppo": {"learning_rate": [3e-3, 0], "horizon": 32, "minibatch_size": 64, "epochs": 4},
    "evolution": {"generations": 4, "genes": {"gamma": {"min": 0.9, "max": 0.99}}, "architecture": {"rate": 0}},
    "fitness": {"score_episodes": 5, "pick_episodes": 4},
    "train": {"total_steps": 12_000, "seed": 3, "threads": 1, "run_dir": "first"},
}


class Watcher(Callback):
    def __init__(self):
        self.episodes, self.steps, self.sizes = [], [], []

    def on_episode(self, episode: Episode, control: Control) -> None:
        self.episodes.append((episode.score, episode.length))

    def on_update(self, update: Update, control: Control) -> None:
        self.steps.append(update.steps)

    def fitness(self, member: MemberState) -> float:
        return member.fitness - member.genes["epochs"] / 100

    def on_generation(self, generation: Generation, control: Control) -> None:
        self.sizes.append(len(generation.members))


watcher = Watcher()
result = evopuffer.train(config, callbacks=[watcher], quiet=True)
assert all(score == length for score, length in watcher.episodes)
assert watcher.steps == sorted(watcher.steps)
assert (watcher.sizes[0], watcher.sizes[-1]) == (4, 2)
assert result.score > 25

longer = evopuffer.resume(result.run_dir, {"train.total_steps": 15_000}, quiet=True)
assert result.steps < longer.steps <= 15_000
assert evopuffer.evaluate(result.run_dir, episodes=7, seed=1).mean > 25
assert "fitness" in evopuffer.plot(result.run_dir, "figures").figures

policy, env = evopuffer.load_policy(result.run_dir), gymnasium.make("CartPole-v1")
observation, _ = env.reset(seed=0)
policy.reset()
for _ in range(20):
    observation, _, terminated, _, _ = env.step(policy.act(observation))
    assert not terminated

second = evopuffer.Config(**config | {"train": config["train"] | {"run_dir": "second"}})
assert second.ppo.horizon == 32
with evopuffer.Trainer(second, quiet=True) as trainer:
    for generation in trainer.generations():
        if generation.number == 2:
            assert 0.02 in [member.genes["entropy_coef"] for member in generation.members]
            break
        trainer.set_genes(generation.members[0].number, entropy_coef=0.02)
    assert trainer.finish().steps < 12_000

command = [sys.executable, "-m", "evopuffer", "evaluate", "first", "--episodes", "3", "--sampled", "--json"]
assert len(json.loads(subprocess.run(command, capture_output=True, check=True).stdout)["returns"]) == 3
print("the program ran to its end")
