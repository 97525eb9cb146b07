"""Several real processes, started by Accelerate, by torchrun, or by hand as if on separate machines."""

import json
import shutil
import signal
from contextlib import ExitStack, contextmanager

import psutil
import pytest

import evopuffer
from evopuffer.config.evolution import PopulationConfig
from evopuffer.machine import allotted_cores, usable_cores
from evopuffer.report.winner_history import is_restart
from evopuffer.run.cluster import Cluster
from evopuffer.storage.store import read_checkpoint

from helpers import (
    COPYING,
    FEW_PASSES,
    FIXED_SHAPES,
    NO_RECIPES,
    ROOT,
    SIGKILL,
    alive,
    background,
    checkpoints,
    free_port,
    needs_posix,
    probe,
    read_rows,
    small_config,
    wait_until,
    with_path,
    write_config,
)

SCRIPT = ROOT / "tests/train_without_plot.py"
EAGER = {"noise_gate": 0, "generations": 8}
CPU_ONLY = with_path(ROOT / "tests") | {"CUDA_VISIBLE_DEVICES": ""}


def accelerate(*arguments, flags=()):
    flags = [*flags, "--config_file", ROOT / "configs/accelerate/cpu.yaml", "--main_process_port", free_port()]
    return background(
        "-m", "accelerate.commands.launch", *flags, ROOT / "train_population.py", *arguments, env=CPU_ONLY
    )


def torchrun(processes, *arguments, script):
    flags = ["--nproc-per-node", processes, "--master-addr", "127.0.0.1", "--master-port", free_port()]
    return background("-m", "torch.distributed.run", *flags, script, *arguments, env=CPU_ONLY)


@contextmanager
def by_hand(folders, *arguments, script=SCRIPT):
    """Start a process in each folder, with no launcher to end the others when one fails."""
    shared = {"WORLD_SIZE": str(len(folders)), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    shared |= {"LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1", "OMP_NUM_THREADS": "1"}
    with ExitStack() as stack:
        yield [
            stack.enter_context(background(script, *arguments, cwd=folder, env=CPU_ONLY | shared | {"RANK": str(rank)}))
            for rank, folder in enumerate(folders)
        ]


def finished(launch):
    with launch as process:
        printed, errors = process.communicate(timeout=300)
    assert process.returncode == 0, errors
    return printed, errors


def finish_on(processes, *arguments, script=SCRIPT):
    """A launcher would take as long to import PyTorch as each process does."""
    with by_hand([ROOT / "tests"] * processes, *arguments, script=script) as started:
        for process in started:
            errors = process.communicate(timeout=300)[1]
            assert process.returncode == 0, errors


def summary(folder):
    return json.loads((folder / "summary.json").read_text())


def assert_same_run(folder, alone):
    for name in ("metrics.jsonl", "lineage.jsonl", "best/policy.safetensors", "members/3.safetensors"):
        assert (folder / name).read_bytes() == (alone / name).read_bytes(), name
    for key in ("score", "steps", "finalists"):
        assert summary(folder)[key] == summary(alone)[key]


def train_alone_and_on(processes, folder, **configs):
    """Train each config into `one/NAME` here, and into `several/NAME` in a single launch, since a launch is slow."""
    paths = []
    for name, config in configs.items():
        config["evolution"] |= FIXED_SHAPES
        config["train"]["run_dir"] = str(folder / "one" / name)
        evopuffer.train(config, quiet=True)
        config["train"]["run_dir"] = str(folder / "several" / name)
        paths.append(write_config(folder / f"{name}.yaml", config))
    script = folder / "train_each.py"
    script.write_text(
        "import sys, evopuffer, train_without_plot\nfor path in sys.argv[1:]:\n    evopuffer.train(path, quiet=True)"
    )
    finish_on(processes, *paths, script=script)
    return folder / "one", folder / "several"


def teams(env, **agents):
    evolution = EAGER | {"weights": {"dormant": 0.9}}
    return small_config(env=env, agents=agents, evolution=evolution)


def two_islands():
    """Each of two processes holds one island. Three processes have to divide them."""
    evolution = {"generations": 30, "noise_gate": 1}
    return small_config(
        env="probe_envs:Lucky-v0", population={"size": 8}, evolution=evolution, train={"total_steps": 32_000}
    )


def test_three_processes_agree_with_one_on_a_target_on_restarts_and_on_ratings(tmp_path):
    horizons = small_config(
        evolution={"genes": {"horizon": {"min": 16, "max": 32}}, "generations": 20},
        population={"size": 5},
        train={"total_steps": 100_000, "target_fitness": 150},
    )
    restarts = small_config(
        env={"id": "hint_envs:Hint", "kwargs": {"reward": 0}},
        evolution={"generations": 30},
        train={"total_steps": 20_000},
    )
    nim = teams("game_envs:Nim", mode="competitive", pool_size=3)
    memory = small_config(
        env="recipe_envs:hidden_cartpole", evolution={"generations": 15}, train={"total_steps": 20_000}
    )
    runs = {"horizons": horizons, "restarts": restarts, "memory": memory, "nim": nim, "islands": two_islands()}
    one, three = train_alone_and_on(3, tmp_path, **runs)

    assert '"frames"' in (three / "memory/lineage.jsonl").read_text()
    for name in runs:
        assert_same_run(three / name, one / name)
    assert summary(three / "horizons")["ending"] == "target"
    assert '"restart"' in (three / "restarts/lineage.jsonl").read_text()
    assert read_rows(three / "nim/lineage.jsonl")


def test_two_processes_agree_with_one_on_a_curriculum_on_teams_and_on_the_stacked_engine(tmp_path):
    stages = [{"value": 2}, {"value": {"min": 2, "max": 4}}, {"value": 4}, {"value": 5}]
    maze = small_config(
        env={"id": "native/maze", "kwargs": {"max_episode_steps": 60}},
        curriculum={"parameter": "difficulty", "stages": stages, "threshold": 0.5, "review_share": 0.2},
        evolution=EAGER | {"generations": 16},
        train={"total_steps": 50_000},
    )
    images = small_config(
        env="pixel_envs:Noise",
        network={"recurrent": "lstm", "lstm_size": 16, "latent": 16},
        population={"size": 2},
        train={"total_steps": 1000},
    )
    stacked = small_config(
        env="Pendulum-v1", ppo=FEW_PASSES, evolution={"generations": 12}, train={"engine": "stacked"}
    )
    automatic = small_config(
        env="stage_envs:Corridor",
        curriculum={"parameter": "length", "start": 1, "step": 3, "max": 7},
        evolution={"generations": 20},
        train={"total_steps": 40_000},
    )
    heat = {"heat": {"start": 1.0, "min": 0.1, "max": 9.0}}
    ranges = small_config(env="stage_envs:Window", curriculum={"ranges": heat}, evolution={"generations": 14})
    exact = {"maze": maze, "automatic": automatic, "ranges": ranges, "islands": two_islands()}
    exact |= {"team": teams("game_envs:Signal"), "mixed": teams("pettingzoo.classic.rps_v2", mode="competitive")}
    one, two = train_alone_and_on(2, tmp_path, images=images, stacked=stacked, **exact)

    for name in exact:
        assert_same_run(two / name, one / name)
    assert any(any(row["reviews"]) for row in read_rows(two / "automatic/generations.jsonl"))
    assert summary(two / "ranges")["ranges"]["heat"]["max"] > 4
    assert not summary(two / "mixed")["deterministic"]
    births = read_rows(two / "islands/lineage.jsonl")
    assert any(birth["member"] // 4 != birth["parent"] // 4 for birth in births)
    assert any(map(is_restart, births))
    assert read_rows(two / "maze/generations.jsonl")[-1]["stage"] >= 2
    assert read_rows(two / "team/lineage.jsonl")

    # The stacked engine rounds differently with another number of members, so only the first generation is compared.
    for name, members in (("images", 2), ("stacked", 4)):
        alone, shared = (read_rows(run / name / "metrics.jsonl")[:members] for run in (one, two))
        for field in ("member", "steps", "fitness", "value_loss", "entropy", "gradient_norm"):
            assert [row[field] for row in shared] == pytest.approx([row[field] for row in alone], rel=1e-3), field


CONTROLLED = """
import sys
import evopuffer
import train_without_plot

class Controller(evopuffer.Callback):
    episodes = 0

    def on_episode(self, episode, control):
        self.episodes += episode.member == 3

    def fitness(self, member):
        return member.number + self.episodes / 1000

    def on_generation(self, generation, control):
        control.set_genes(3, epochs=generation.number)
        if generation.number == 3:
            control.stop()

evopuffer.train(sys.argv[1], callbacks=[Controller()], quiet=True)
"""


def test_callbacks_control_two_processes_as_they_do_one_and_a_tracker_gets_one_run(tmp_path):
    (tmp_path / "controlled.py").write_text(CONTROLLED)
    for name, trackers in (("one", []), ("two", ["tensorboard"])):
        log = {"trackers": trackers, "timeout": 300}
        config = small_config(tmp_path / name, evolution=FIXED_SHAPES, log=log)
        job = tmp_path / "controlled.py", write_config(tmp_path / "config.yaml", config)
        finished(torchrun(2, job[1], script=job[0]) if trackers else background(*job, env=CPU_ONLY))
    assert_same_run(tmp_path / "two", tmp_path / "one")
    assert (summary(tmp_path / "two")["ending"], summary(tmp_path / "two")["winner"]) == ("stopped", 3)
    assert len(list(tmp_path.glob("two/trackers/tensorboard/**/events.*"))) == 1
    assert json.loads((tmp_path / "two/trackers/tensorboard.json").read_text())["generations"] == 3


def test_two_processes_give_the_same_metrics_as_one_on_the_fused_engine(tmp_path):
    env = {"id": "Pendulum-v1", "kwargs": {"max_episode_steps": 50}}
    sections = {"population": {"size": 5}, "evolution": COPYING | {"generations": 20}}
    config = small_config(tmp_path / "one", env, train={"total_steps": 20_000, "threads": "auto"}, **sections)
    evopuffer.train(config, quiet=True)
    path = write_config(tmp_path / "config.yaml", config)
    printed, _ = finished(accelerate("--config", path, "--train.run_dir", tmp_path / "two", "--env.workers", 1))

    assert_same_run(tmp_path / "two", tmp_path / "one")
    # The processes hold members 0, 1, 2 and 3, 4, so these children have a parent on the other process.
    births = read_rows(tmp_path / "two/lineage.jsonl")
    assert any((birth["member"] < 3) != (birth["parent"] < 3) for birth in births)
    assert printed.count("generation 1:") == 1
    assert summary(tmp_path / "two")["processes"] == 2
    assert summary(tmp_path / "two")["threads"] == max(len(usable_cores()) // 2, 1)


def test_two_processes_find_a_recipe_as_one_does_and_resume_in_the_middle_of_its_trial(tmp_path):
    env = {"id": "recipe_envs:Drift", "reset_each_generation": True}
    sections = {"population": {"size": 8}, "evolution": FIXED_SHAPES | {"generations": 20}}
    config = small_config(tmp_path / "one", env, train={"total_steps": 64_000, "keep_checkpoints": 99}, **sections)
    alone = evopuffer.train(config, quiet=True).run_dir
    assert "memory (4 frames)" in summary(alone)["findings"][0]

    folder = shutil.copytree(alone, tmp_path / "two")
    saved = checkpoints(folder)
    splits = [len(read_checkpoint(path).run_state.search.islands) > 2 for path in saved]
    for path in saved[splits.index(True) + 2 :]:
        shutil.rmtree(path)
    (folder / "summary.json").unlink()
    finish_on(2, "--resume", folder)
    assert_same_run(folder, alone)


def test_two_processes_share_a_replay_and_train_a_q_critic_as_one_does(tmp_path):
    env = {"id": "Pendulum-v1", "num_envs": 2, "reset_each_generation": True}
    sections = {"q_critic": {"updates_per_step": 0.1}, "train": {"total_steps": 16_000, "keep_checkpoints": 99}}
    alone = evopuffer.train(small_config(tmp_path / "one", env, evolution={"generations": 8}, **sections), quiet=True)
    assert any(row["q_critic"] for row in read_rows(alone.run_dir / "metrics.jsonl"))
    folder = shutil.copytree(alone.run_dir, tmp_path / "two")
    for path in checkpoints(folder)[1:]:
        shutil.rmtree(path)
    (folder / "summary.json").unlink()
    finish_on(2, "--resume", folder)
    assert_same_run(folder, alone.run_dir)


def test_two_processes_resume_env_genes_multipliers_and_validation_as_one_runs_them(tmp_path):
    env = {"id": "objective_envs:Spender", "reset_each_generation": True, "validation": {"episodes": 4}}
    evolution = FIXED_SHAPES | NO_RECIPES | {"generations": 20, "env_genes": {"unit": {"min": 0.5, "max": 2}}}
    sections = {"evolution": evolution, "constraints": {"spent": {"max": 3}}}
    config = small_config(tmp_path / "one", env, train={"total_steps": 20_000, "keep_checkpoints": 99}, **sections)
    alone = evopuffer.train(config, quiet=True).run_dir

    folder = shutil.copytree(alone, tmp_path / "two")
    saved = checkpoints(folder)
    states = [read_checkpoint(path).run_state for path in saved]
    last = next(i for i, state in enumerate(states) if i > 1 and len(state.search.islands) > 1)
    older, challenger = states[last].search.islands
    assert states[last].validation.best
    assert older.env_genes != challenger.env_genes
    assert challenger.multipliers
    for path in saved[last + 1 :]:
        shutil.rmtree(path)
    (folder / "summary.json").unlink()
    finish_on(2, "--resume", folder)
    assert_same_run(folder, alone)


def test_cnns_and_lstms_evolve_across_processes_in_bf16(tmp_path):
    network = {"recurrent": "lstm", "lstm_size": 8, "latent": 16, "convolutions": [[4, 3, 2]]}
    sections = {"population": {"size": 2}, "evolution": EAGER | COPYING | {"architecture": {"rate": 1, "min_width": 4}}}
    config = small_config(
        tmp_path / "run", "pixel_envs:Noise", network=network, train={"total_steps": 3000}, **sections
    )
    finished(accelerate("--config", write_config(tmp_path / "config.yaml", config), flags=["--mixed_precision=bf16"]))
    births = read_rows(tmp_path / "run" / "lineage.jsonl")
    assert {birth["parent"] for birth in births} == {0, 1}
    assert "architecture" in {mutation["kind"] for birth in births for mutation in birth["mutations"]}
    assert summary(tmp_path / "run")["processes"] == 2


def test_a_process_with_no_member_waits_and_only_the_main_one_writes(tmp_path):
    hosts = [tmp_path / name for name in "abc"]
    for host in hosts:
        host.mkdir()
    config = small_config("run", population={"size": 2})
    with by_hand(hosts, "--config", write_config(tmp_path / "c.yaml", config)) as processes:
        outputs = [process.communicate(timeout=300) for process in processes]
    assert [process.returncode for process in processes] == [0, 0, 0]
    assert "warning: the population of 2 is smaller than the 3 processes; 1 will wait" in outputs[0][1]
    assert [printed for printed, _ in outputs[1:]] == ["", ""]
    assert [list(host.iterdir()) for host in hosts] == [[hosts[0] / "run"], [], []]
    assert read_rows(hosts[0] / "run/generations.jsonl")[-1]["members"] == 2


def test_a_run_resumes_on_another_number_of_processes(tmp_path):
    env, train = {"id": "native/cartpole", "reset_each_generation": True}, {"keep_checkpoints": 99}
    alone = evopuffer.train(small_config(tmp_path / "one", env, evolution=EAGER, train=train), quiet=True).run_dir
    folder = shutil.copytree(alone, tmp_path / "moved")

    for path in checkpoints(folder)[1:]:
        shutil.rmtree(path)
    (folder / "summary.json").unlink()
    (tmp_path / "elsewhere").mkdir()
    with by_hand([tmp_path, tmp_path / "elsewhere"], "--resume", "moved") as processes:
        assert "resuming from generation 1\n" in processes[0].communicate(timeout=300)[0]
        assert [process.wait(timeout=60) for process in processes] == [0, 0]
    assert summary(folder)["processes"] == 2
    assert_same_run(folder, alone)

    for path in checkpoints(folder)[4:]:
        shutil.rmtree(path)
    (folder / "summary.json").unlink()
    evopuffer.resume(folder, quiet=True)
    assert summary(folder)["processes"] == 1
    assert_same_run(folder, alone)


def endless(tmp_path, env):
    return write_config(tmp_path / "c.yaml", small_config(tmp_path / "run", env, train={"total_steps": 1e12}))


@pytest.mark.parametrize("sent", [signal.SIGTERM, SIGKILL], ids=lambda sent: sent.name)
@needs_posix
def test_a_signal_to_the_launcher_saves_every_processs_work(tmp_path, sent):
    steps = tmp_path / "steps"
    with accelerate("--config", endless(tmp_path, probe("Counted", path=str(steps)))) as launcher:
        wait_until(lambda: steps.exists() and steps.stat().st_size > 5000)
        descendants = [child.pid for child in psutil.Process(launcher.pid).children(recursive=True)]
        launcher.send_signal(sent)
        errors = launcher.communicate(timeout=90)[1]
    assert errors.count("train --resume") == 1
    wait_until(lambda: not any(map(alive, descendants)), seconds=30)
    saved = read_checkpoint(checkpoints(tmp_path / "run")[-1])
    assert (saved.run_state.steps, len(saved.members)) == (steps.stat().st_size, 4)


@needs_posix
def test_a_signal_to_one_process_stops_all_with_the_run_saved(tmp_path):
    with by_hand([tmp_path] * 2, "--config", endless(tmp_path, "native/cartpole")) as processes:
        wait_until((tmp_path / "run/metrics.jsonl").exists)
        psutil.wait_procs([psutil.Process(processes[1].pid)], timeout=2)
        processes[1].terminate()
        assert [process.wait(timeout=60) for process in processes] == [143, 143]
    assert len(checkpoints(tmp_path / "run")) == 1


@pytest.mark.parametrize(
    ("victim", "fate", "other_is_stuck"),
    [(0, "SIGKILL", False), (1, "SIGKILL", True), (1, "raise", False), (0, "raise", False), (1, "SIGSTOP", False)],
)
@needs_posix
def test_when_one_process_fails_all_exit_within_30_seconds(tmp_path, victim, fate, other_is_stuck):
    hosts = [tmp_path / "0", tmp_path / "1"]
    for host in hosts:
        host.mkdir()
    with by_hand(hosts, "--config", endless(tmp_path, probe("FailsOnDemand"))) as processes:
        wait_until(lambda: all((host / "stepping").exists() for host in hosts))
        if other_is_stuck:
            (hosts[1 - victim] / "hang").touch()
            wait_until((hosts[1 - victim] / "hanging").exists)
        if fate == "raise":
            (hosts[victim] / "raise").touch()
        else:
            processes[victim].send_signal(signal.Signals[fate])
        errors = processes[1 - victim].communicate(timeout=30)[1]
        assert processes[1 - victim].returncode == 1
        assert "process" in errors
        assert "Traceback" not in errors
        if fate == "raise":
            assert "the simulator caught fire" in processes[victim].communicate(timeout=30)[1]
            assert processes[victim].returncode == 1


def test_bad_input_on_the_main_process_ends_the_others_too(tmp_path):
    with by_hand([tmp_path] * 2, "--resume", "nowhere") as processes:
        errors = [process.communicate(timeout=90)[1] for process in processes]
    assert [process.returncode for process in processes] == [2, 1]
    assert "'nowhere' is not a run folder" in errors[0]
    assert "Traceback" not in "".join(errors)


@pytest.mark.parametrize(
    ("members", "expected"), [(16, [8, 4, 4]), (13, [5, 4, 4]), (8, [3, 3, 2]), (3, [1, 1, 1]), (1, [1, 0, 0])]
)
def test_processes_get_whole_islands_if_there_are_enough_and_no_member_is_left_out(members, expected):
    cluster = Cluster()
    cluster.size = 3
    cluster.divide(PopulationConfig(size=members, island_size=4).islands())
    by_rank = [list(cluster.positions(rank)) for rank in range(3)]
    assert [len(held) for held in by_rank] == expected
    assert [member for held in by_rank for member in held] == list(range(members))


def test_processes_share_the_cores_that_they_have_in_common():
    twelve = set(range(12))
    assert allotted_cores(twelve, [twelve] * 3) == 4
    assert allotted_cores(twelve, [twelve] * 5) == 2
    assert allotted_cores({0}, [{0}] * 4) == 1
    assert allotted_cores({0, 1, 2, 3}, [{0, 1, 2, 3}, {4, 5, 6, 7}]) == 4


@pytest.mark.parametrize("shares", [False, "auto"])
def test_two_processes_learn_on_a_device_env(tmp_path, shares):
    env = {"id": "device_envs:Match", "backend": "torch", "kwargs": {"masked": True}}
    ppo = {"learning_rate": 0.01, "horizon": 8, "gamma": 0.5, "critic_epochs": 0, "reuse_rollouts": 0, "epochs": 1}
    genes = dict.fromkeys(("epochs", "reuse_rollouts", "critic_epochs"), "frozen")
    evolution = {"share_across_processes": shares, "genes": genes, "architecture": {"rate": 0}}
    config = small_config(tmp_path / "run", env, ppo=ppo, evolution=evolution, train={"total_steps": 5000})
    finish_on(2, "--config", write_config(tmp_path / "config.yaml", config))
    assert (summary(tmp_path / "run")["score"], summary(tmp_path / "run")["processes"]) == (4, 2)
    # The return normalizer counts every new step that its member has learned from.
    checkpoint = read_checkpoint(checkpoints(tmp_path / "run")[-1])
    counts = {member.models["agent"].return_moments.count for member in checkpoint.members}
    assert counts == {checkpoint.run_state.trained_steps // (1 if shares else 2)}
