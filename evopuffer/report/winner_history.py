"""Traces the winner's ancestry, and writes best/config.yaml and best/replay.yaml from it."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from evopuffer.config.schema import Config
from evopuffer.envs.spaces.agents import AgentSpec
from evopuffer.networks.member import Member
from evopuffer.pbt.plan import RESTART, env_gene_changes, recipe_changes
from evopuffer.pbt.recipes import with_initial_noise
from evopuffer.storage import run_folder
from evopuffer.storage.logs import Row, parse_rows


def write_history(
    folder: Path, logs: Mapping[str, bytes], config: Config, winner: Member, won_in: int, agent_spec: AgentSpec
) -> None:
    """Write the winner's final settings, and their changes along its ancestry, as configs for a single agent."""
    metrics, generations, lineage = (parse_rows(logs[name], folder / name) for name in run_folder.LOGS)
    # A starting policy that has won has the settings of the first generation.
    generations = generations[: max(won_in, 1)]
    images = len(agent_spec.first_codecs.observations.images)
    root, births = ancestry(winner.number, [birth for birth in lineage if birth["generation"] <= len(generations)])
    first = next(row for row in metrics if row["member"] == root)
    progress = _schedule_progress(generations)
    recipe = recipe_changes([mutation for birth in births for mutation in birth["mutations"]])
    config = with_initial_noise(config, recipe, winner.first_spec)
    if winner.has_q_critic:
        config = config.with_values({"q_critic.alone": True})
    # The winner owes nothing to its ancestors before a restart, and a schedule cannot change a recipe or the env.
    if restarts := [birth for birth in births if is_restart(birth) or _changes_island(birth)]:
        birth = restarts[-1]
        first = next(row for row in metrics if all(row[key] == birth[key] for key in ("member", "generation")))
        births, began = births[births.index(birth) + 1 :], progress[birth["generation"] - 2]
        progress = [(at - began) / (1 - began) for at in progress]
    last = next(row for row in metrics if (row["member"], row["generation"]) == (winner.number, len(generations)))
    config = _on_env_genes(config, last["env_genes"])
    final = _single_agent_config(config, winner.genes, winner.first_spec.describe(), images)
    replay = _single_agent_config(config, first["genes"], first["network"], images)
    replay["evolution"]["schedule"] = [
        change for birth in births if (change := _scheduled_change(birth, progress[birth["generation"] - 2]))
    ]
    run_folder.write_winner_config(folder / run_folder.WINNER_CONFIG, final, "with the winner's final settings")
    description = "whose genes and shape change as they did along the winner's ancestry"
    run_folder.write_winner_config(folder / run_folder.WINNER_REPLAY, replay, description)


def ancestry(member: int, lineage: Sequence[Row]) -> tuple[int, list[Row]]:
    """Return the initial member that a member descends from, and the births in between, earliest first."""
    births: list[Row] = []
    for birth in reversed(lineage):
        # A parent may itself have been replaced in the same generation, by a child that is no ancestor.
        if birth["member"] == member and not (births and births[0]["generation"] == birth["generation"]):
            member, births = birth["parent"], [birth, *births]
    return member, births


def is_restart(birth: Row) -> bool:
    return any(mutation.get("operation") == RESTART for mutation in birth["mutations"])


def _changes_island(birth: Row) -> bool:
    return bool(recipe_changes(birth["mutations"]) or env_gene_changes(birth["mutations"]))


def _on_env_genes(config: Config, genes: Mapping[str, Any]) -> Config:
    """Train on the genes, and keep the config's own values for evaluation and validation."""
    env = config.env
    configured = {name: env.kwargs[name] for name in genes if name in env.kwargs and env.kwargs[name] != genes[name]}
    values = {"env.kwargs": env.kwargs | dict(genes)}
    if not env.evaluates_on_training_envs:
        values["env.evaluation.kwargs"] = configured | env.evaluation.kwargs
    if env.validation.is_used:
        values["env.validation.kwargs"] = configured | env.validation.kwargs
    return config.with_values(values)


def _schedule_progress(generations: Sequence[Row]) -> list[float]:
    """Recompute the progress at each generation's end. The logged values drop when a resume raises a limit."""
    trained = np.array([row["steps"] - row["evaluation_steps"] for row in generations])
    # The final progress is below 1 if a target ended the run.
    return (trained / max(trained[-1], 1) * generations[-1]["schedule_share"]).tolist()


def _scheduled_change(birth: Row, progress: float) -> Row | None:
    """Turn a birth into an entry of `evolution.schedule`. Weight mutations are not settings, and are left out."""
    mutations = birth["mutations"]
    genes = {mutation["gene"]: mutation["to"] for mutation in mutations if mutation["kind"] == "hyperparameter"}
    shape = [
        {key: mutation[key] for key in ("operation", "network", "to", "group") if key in mutation}
        for mutation in mutations
        if mutation["kind"] == "architecture"
    ]
    at = min(max(round(progress, 4), 1e-4), 1 - 1e-4)
    return {"at": at, "genes": genes, "shape": shape} if genes or shape else None


def _single_agent_config(config: Config, genes: Mapping[str, float], shape: Mapping[str, Any], images: int) -> Row:
    settings = config.model_dump(mode="json")
    settings["ppo"] = config.ppo.with_genes(genes).model_dump(mode="json")
    if config.q_critic.alone:
        # The island may have inherited this gene, which only PPO reads.
        settings["ppo"]["novelty_coef"] = 0
    # `network.convolutions` applies to all images, while a member's description gives only the first image's.
    # A description leaves these out if the network has none, whatever the run began with.
    settings["network"] |= {"frame_stack": 1, "action_repeat": 1}
    settings["network"] |= {key: value for key, value in shape.items() if key != "convolutions" or images == 1}
    settings["env"]["num_envs"] = config.batch_envs
    settings["population"] = {"size": 1}
    settings["evolution"] = {"strategy": "none", "architecture": settings["evolution"]["architecture"]}
    settings["train"] |= {"seed": (config.train.seed + 1) % 2**63, "run_dir": None, "warm_start": None}
    return settings
