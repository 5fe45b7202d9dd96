import numpy as np
import pytest

from rlhf.inference import statistics
from rlhf.metrics import repetition

chance = np.random.default_rng(0)


def test_the_interval_of_a_mean_is_two_standard_errors():
    found = statistics.mean(np.arange(400) % 2)
    assert found == pytest.approx(
        {"value": 0.5, "low": 0.451, "high": 0.549, "count": 400}, abs=0.006
    )
    assert statistics.wins(np.array([1.0001, 0, 2]), np.ones(3)).tolist() == [0.5, 0, 1]


def test_a_share_of_all_or_none_is_still_uncertain():
    assert statistics.win_rate(np.ones(24))["low"] == pytest.approx(0.862, abs=1e-3)
    found = statistics.share(np.arange(10) < 2)
    assert (found["low"], found["high"]) == pytest.approx((0.0567, 0.5098), abs=1e-4)


def test_equal_values_never_give_an_interval_without_width():
    wrong = statistics.mean(np.zeros(2), bounds=(0, 1))
    assert (wrong["low"], wrong["high"]) == pytest.approx((0, 0.658), abs=1e-3)
    no_gain = statistics.mean(np.zeros(2), bounds=(-1, 1))
    assert (no_gain["low"], no_gain["high"]) == pytest.approx((-0.658, 0.658), abs=1e-3)
    ties = np.full(30, 0.5)
    for found in (
        statistics.win_rate(ties),
        statistics.win_rate_at_equal_length(ties, np.arange(-15, 15)),
    ):
        assert (found["low"], found["high"]) == pytest.approx((0.443, 0.557), abs=1e-3)
    for count in (1, 2, 50):
        unbounded = statistics.mean(np.full(count, 0.1))
        assert unbounded["low"] is None and unbounded["high"] is None


@pytest.mark.parametrize("count", [2, 3, 8])
def test_intervals_of_small_samples_cover_the_truth(count):
    draw = np.random.default_rng(count)
    means = [statistics.mean(draw.normal(1, 2, count)) for _ in range(150)]
    rates = [statistics.win_rate(draw.choice([0.5, 1], count, p=[0.8, 0.2])) for _ in range(150)]
    assert np.mean([x["low"] <= 1 <= x["high"] for x in means]) > 0.9
    assert np.mean([x["low"] <= 0.6 <= x["high"] for x in rates]) > 0.9


@pytest.mark.parametrize("merit", [0, 1])
def test_wins_that_come_from_length_are_taken_out(merit):
    longer_by = chance.normal(60, 80, 600).round()
    odds = np.exp(merit + 3 * np.tanh(longer_by / 100))
    won = (chance.random(600) < odds / (1 + odds)).astype(float)
    found, truth = statistics.win_rate_at_equal_length(won, longer_by), 1 / (1 + np.exp(-merit))
    assert found["low"] < truth < found["high"] < won.mean() + 0.01


def test_equal_length_needs_lengths_that_overlap():
    assert statistics.win_rate_at_equal_length(np.ones(50), np.arange(1, 51)) is None
    assert statistics.win_rate_at_equal_length(np.ones(50), np.zeros(50))["value"] == 1
    assert statistics.win_rate_at_equal_length(np.ones(50), np.arange(-25, 25))["value"] > 0.99


def test_calibration():
    sure = np.log(0.75 / 0.25)
    assert statistics.calibration(np.array([sure, sure, sure, -sure]))["error"] == pytest.approx(0)
    assert statistics.calibration(np.array([99.0, -99, 0, 0]))["error"] == pytest.approx(0.25)


def test_repetition():
    assert [repetition(x) for x in ([1], [1, 2, 3, 4], [7] * 6)] == [0, 0, 0.75]


def test_a_penaltys_interval_mirrors_a_bonuss():
    fired = np.array([1.0] + [0.0] * 23)
    bonus, penalty = (statistics.mean(x, statistics.known_range(set(x))) for x in (fired, -fired))
    assert (penalty["low"], penalty["high"]) == pytest.approx((-bonus["high"], -bonus["low"]))
    assert (bonus["low"], bonus["high"]) == pytest.approx((0.0074, 0.2024), abs=1e-4)
    assert statistics.known_range({0.0}) is None
