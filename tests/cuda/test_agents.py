"""An agent's tree of calls is sampled and trained on the tuned path of the virtual device."""

import pytest

from tests.cuda.observing import on_tuned_path
from tests.support import endpoint, tiny
from tests.support.ranks import train


@pytest.mark.slow
def test_a_tree_of_calls_trains(tmp_path):
    model = endpoint.save_model(tmp_path / "model")
    data = endpoint.write_rows(tmp_path / "rows.jsonl", endpoint.TREES)
    more = [f"data.train={data}", endpoint.BY_ROW, "precision=bf16", "numerics.exact=false"]
    settings = endpoint.settings("ppo", model, tmp_path / "run", *more)
    on_tuned_path(1, train, "ppo", settings, samples=True)
    for step in tiny.metrics_of(tmp_path / "run"):
        assert step["env/end/error"] == 0 and step["env/turns"] == 18 / 4
        assert step["precision/sampler_gap"] < 0.1 and step["grad_norm"] > 0
