import os
import runpy
from pathlib import Path

import pytest
from hypothesis import settings

# Tests run side by side, and PyTorch threads that spin for a busy core slow each other a hundredfold.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

QUICK_START = Path(__file__).parent / "quick_start"
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(QUICK_START), os.environ.get("PYTHONPATH")]))
runpy.run_path(QUICK_START / "sitecustomize.py")

# These cover the arithmetic, the search, the settings and the API, and start few processes.
QUICK = (
    "config/",
    "pbt/",
    "networks/",
    "ppo/test_ppo",
    "ppo/test_off_policy",
    "learners/test_gradient_steps",
    "test_api",
)
QUICK += ("envs/test_contract", "envs/test_wrappers", "run/test_finished_runs")

settings.register_profile("quick", max_examples=25, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")


@pytest.fixture(autouse=True)
def without_the_final_plot(monkeypatch):
    """It takes longer than many a test's run. Commands, and the runs that a module shares, still draw it."""
    monkeypatch.setattr("evopuffer.report.plots._write_fitness_plot", lambda folder: None)


@pytest.fixture
def without_images(monkeypatch):
    """For a test that reads only a report's text or its figures' parts. Most of a report's time is rendering."""
    monkeypatch.setattr("evopuffer.report.plots.image_of", lambda figure, kind="png": b"")


def pytest_itemcollected(item):
    if item.path.relative_to(Path(__file__).parent).as_posix().startswith(QUICK):
        item.add_marker("quick")
