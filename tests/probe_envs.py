"""Tiny envs that each isolate one thing. They are registered as `probe_envs:Name-v0`."""

import contextlib
import os
import subprocess
import sys
import time
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium import spaces

# The start-up check resets its envs with these seeds, and a vector env adds each sub-env's index.
CHECK_SEEDS = {seed + index for seed in np.random.default_rng(0).integers(2**31, size=4).tolist() for index in range(4)}


class Probe(gymnasium.Env):
    observation_space = spaces.Box(-np.inf, np.inf, (1,))
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.is_being_checked = self.np_random_seed in CHECK_SEEDS
        self.time = 0
        self.begin()
        return self.observe(), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        self.time += 1
        reward, terminated = self.outcome(action)
        return self.observe(), reward, terminated, False, {}

    def begin(self):
        pass

    def observe(self):
        return np.zeros(1, np.float32)


class Constant(Probe):
    """The same reward at every step. Without a `length` or a time limit it never ends."""

    def __init__(self, reward=1.0, length=None):
        self.reward, self.length = reward, length

    def outcome(self, action):
        return self.reward, self.time == self.length


class ShortOrLong(Probe):
    """Reward 1 a step for 5 or for 500 steps, at even odds."""

    def begin(self):
        self.length = self.np_random.choice([5, 500])

    def outcome(self, action):
        return 1.0, self.time == self.length


class SameArray(Probe):
    """Counts its steps in one array that it keeps overwriting."""

    def __init__(self):
        self.array = np.zeros(1, np.float32)

    def observe(self):
        self.array[0] = self.time
        return self.array

    def outcome(self, action):
        return 0.0, False


class FarSign(Probe):
    """Rewards telling whether an observation near 1000 is above it. Its actions are 5 and 6."""

    observation_space = spaces.Box(990, 1010, (), np.float64)
    action_space = spaces.Discrete(2, start=5)

    def begin(self):
        self.value = 1000 + self.np_random.choice([-1, 1]) * self.np_random.uniform(0.2, 1)

    def observe(self):
        return np.array(self.value)

    def outcome(self, action):
        return float((action == 6) == (self.value > 1000)), True


class Aim(Probe):
    """Rewards an action near the target that its Discrete observation names."""

    observation_space = spaces.Discrete(2, start=-1)
    action_space = spaces.Box(np.array([10.0, -0.01]), np.array([30.0, 0.03]), dtype=np.float64)
    targets = np.array([[14, 0.02], [27, 0.0]])

    def begin(self):
        self.goal = int(self.np_random.integers(2))

    def observe(self):
        return self.goal - 1

    def outcome(self, action):
        return -np.abs((action - self.targets[self.goal]) / [20, 0.04]).sum(), True


def fail(fault):
    if fault == "raise":
        raise RuntimeError("the simulator caught fire")
    if fault == "exit":
        os._exit(7)
    if fault == "kill":
        os.kill(os.getpid(), 9)
    # Not every system can interrupt one long sleep.
    for _ in range(6000) if fault == "hang" else ():
        time.sleep(0.1)


class Faulty(Probe):
    """Fails in one way at one place, in one env alone, and not in the first copy that a trainer builds."""

    built = 0

    def __init__(self, fault, place, trainer, env_index=0, culprit=0):
        self.fault, self.place = fault, place
        Faulty.built += 1
        self.is_spared = env_index != culprit or (os.getpid() == trainer and Faulty.built == 1)
        self.fail_in("constructor")

    def fail_in(self, place):
        if place == self.place and not self.is_spared:
            fail(self.fault)

    def begin(self):
        self.fail_in("reset")

    def observe(self):
        if self.time == 3 and self.fault == "shape":
            return np.zeros(2, np.float32)
        return np.full(1, np.nan if self.time == 3 and self.fault == "nan" else 0, np.float32)

    def outcome(self, action):
        self.fail_in("step")
        return np.inf if self.fault == "inf" else 0.0, self.time == (3 if self.place == "end" else 9)


class Parent(Constant):
    """Starts a process of its own, notes its id, and never ends it. It may then hang."""

    def __init__(self, folder, hang=False):
        super().__init__(length=10)
        self.folder, self.hang, self.child = folder, hang, None

    def outcome(self, action):
        if self.is_being_checked:
            return super().outcome(action)
        if self.child is None:
            self.child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
            Path(self.folder, str(self.child.pid)).touch()
        if self.hang:
            time.sleep(600)
        return super().outcome(action)


class Counted(Constant):
    """Adds a byte to a file for every step after the start-up check, from any process."""

    def __init__(self, path):
        super().__init__(length=10)
        self.path = Path(path)

    def outcome(self, action):
        with self.path.open("ab") as file:
            file.write(b"" if self.is_being_checked else b".")
        return super().outcome(action)


class Gated(Constant):
    """After the start-up check, a step waits until the folder has a file named `open`."""

    def __init__(self, folder):
        super().__init__(length=10)
        self.folder = Path(folder)

    def outcome(self, action):
        while not self.is_being_checked and not (self.folder / "open").exists():
            (self.folder / "waiting").touch()
            time.sleep(0.02)
        return super().outcome(action)


class FailsOnDemand(Constant):
    """Hangs or raises once a file of that name appears in its process's folder."""

    def outcome(self, action):
        Path("stepping").touch()
        if Path("hang").exists():
            Path("hanging").touch()
            time.sleep(600)
        if Path("raise").exists():
            raise RuntimeError("the simulator caught fire")
        return super().outcome(action)


class Board(Constant):
    observation_space = spaces.Box(0, 1, (7, 7, 3))

    def observe(self):
        return self.np_random.random((7, 7, 3), np.float32)


class Flaky(Constant):
    """Gives a reward of 1 a step for 10 steps. Each file in a folder makes one env fail, halfway through."""

    def __init__(self, folder, fault):
        super().__init__(length=10)
        self.folder, self.fault, self.episodes = Path(folder), fault, 0

    def outcome(self, action):
        self.episodes += self.time == 10 and not self.is_being_checked
        for token in self.folder.iterdir() if (self.episodes, self.time) == (2, 5) else ():
            with contextlib.suppress(FileNotFoundError):
                token.unlink()
                fail(self.fault)
        return super().outcome(action)


class Uneven(Probe):
    """Observes its index and its time, and gives its time as the reward. Env 0 waits at each step."""

    observation_space = spaces.Box(0, np.inf, (2,))

    def __init__(self, env_index):
        self.index = env_index

    def observe(self):
        return np.float32([self.index, self.time])

    def outcome(self, action):
        time.sleep(0.25 * (self.index == 0))
        return float(self.time), self.time == 7


class Timekeeper(Constant):
    """An episode's return is its place among those since the last seeded reset."""

    def reset(self, *, seed=None, options=None):
        self.episode = self.episode + 1 if seed is None else 1
        return super().reset(seed=seed)

    def outcome(self, action):
        return float(self.episode * (self.time == 1)), self.time == self.length


class Reporting(Constant):
    """Gives a reward of 7 for 5 steps. Its info has the time always, `early` twice, and `won` at the end."""

    def __init__(self):
        super().__init__(reward=7.0, length=5)

    def reset(self, *, seed=None, options=None):
        return super().reset(seed=seed)[0], {"time": 0, "won": False}

    def step(self, action):
        *outcome, _ = super().step(action)
        sometimes = {"early": -self.time} if self.time <= 2 else {"won": True} if self.time == 5 else {}
        return *outcome, {"time": self.time, "name": "north", **sometimes}


def reporting_vector(mode):
    return gymnasium.vector.SyncVectorEnv([Reporting] * 2, autoreset_mode=mode)


class Lucky(Probe):
    """An episode is one step, whose reward is 0 or 2 at even odds."""

    def outcome(self, action):
        return 2.0 * self.np_random.integers(2), True


class Weather(Probe):
    """Rewards naming one of 6 signs. Far larger is the luck of the day, which only the key `luck` shows."""

    observation_space = spaces.Dict(luck=spaces.Box(-np.inf, np.inf, (1,)), sign=spaces.Discrete(6))
    action_space = spaces.Discrete(6)

    def begin(self):
        self.sign, self.luck = int(self.np_random.integers(6)), self.np_random.normal()

    def observe(self):
        return {"luck": np.float32([self.luck]), "sign": self.sign}

    def outcome(self, action):
        return (action == self.sign) + 30 * self.luck, True


for env in (
    *(Constant, ShortOrLong, SameArray, FarSign, Aim, Faulty, Parent, Counted, FailsOnDemand, Board, Flaky),
    *(Timekeeper, Reporting, Lucky, Weather, Gated),
):
    gymnasium.register(f"{env.__name__}-v0", f"{__name__}:{env.__name__}")
