"""Outliers and heavy tails in observations do not ruin the normalizer, and ordinary observations lose nothing."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from evopuffer.networks.normalizer import Moments, Scaler
from evopuffer.ppo.normalizers import normalize_rows
from evopuffer.ppo.outliers import with_observations

from helpers import train_on_defaults


def moments_after(batches):
    moments = Moments.empty(batches.shape[2])
    for batch in batches.astype(np.float32):
        moments = with_observations(moments, batch, np.ones(len(batch), bool))
    return moments


@given(
    seed=st.integers(0, 99),
    scale=st.floats(1e-3, 1e3),
    outlier=st.floats(allow_nan=False, allow_infinity=False, width=32),
    batch=st.integers(0, 3),
)
def test_one_outlier_moves_a_features_usual_values_only_a_little(seed, scale, outlier, batch):
    clean = scale * (5 + np.random.default_rng(seed).standard_normal((4, 256, 1)))
    spoiled = clean.copy()
    spoiled[batch, 17] = outlier
    usual = scale * np.float32([[3], [5], [7]])
    with_outlier, without = (Scaler.of(moments_after(batches), 1)(usual) for batches in (spoiled, clean))
    np.testing.assert_allclose(with_outlier, without, atol=0.12)


def test_ordinary_features_get_their_plain_mean_and_variance():
    rng = np.random.default_rng(0)
    shape = 6, 512
    columns = rng.standard_normal(shape), rng.uniform(-3, 9, shape), rng.random(shape) < 0.05, np.full(shape, 0.1)
    batches = np.stack(columns, axis=2).astype(np.float32)
    moments, rows = moments_after(batches), batches.reshape(-1, 4).astype(np.float64)
    np.testing.assert_allclose([moments.mean, moments.variance], [rows.mean(0), rows.var(0)], atol=1e-12)


def test_the_moments_follow_a_range_that_has_grown_and_a_second_mode():
    rng = np.random.default_rng(0)
    grown = rng.standard_normal((40, 256)) * np.repeat([1, 1000], [10, 30])[:, None]
    mostly_resting = np.where(rng.random((40, 256)) < 0.1, rng.uniform(0.1, 1, (40, 256)), 1e-5 * grown.clip(-3, 3))
    batches = np.stack([grown, mostly_resting], axis=2)
    np.testing.assert_allclose(moments_after(batches).deviation, batches.std((0, 1)), rtol=0.2)


def test_values_are_left_as_they_are_up_to_five_deviations_and_still_differ_beyond():
    scaler = Scaler.of(Moments(np.zeros(1), np.ones(1), 9), 1)
    given = np.float32([[-2], [5], [50], [-1000], [3e38]])
    expected = [[-2], [5], [5 + 45 / 16], [-(5 + 45 / 16 + 950 / 256)], [5 + 45 / 16 + 950 / 256]]
    np.testing.assert_allclose(scaler(given), expected, rtol=1e-6)
    compiled = normalize_rows(np.arange(5)[None], given, *(array[None] for array in scaler))
    np.testing.assert_allclose(compiled[0], expected, rtol=1e-6)


@pytest.mark.parametrize(("reading", "least"), [("glitch", 9.7), ("marker", 9.5), ("heavy tail", 9.3)])
def test_a_task_with_bad_readings_is_learned(tmp_path, reading, least):
    assert train_on_defaults(tmp_path, "Gauge", 12_000, {"reading": reading})["score"] > least
