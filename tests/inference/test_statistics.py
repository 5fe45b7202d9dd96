import numpy as np
import pytest

from rlhf.inference import statistics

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
    assert [statistics.repetition(x) for x in ([1], [1, 2, 3, 4], [7] * 6)] == [0, 0, 0.75]
