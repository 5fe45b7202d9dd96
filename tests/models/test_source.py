import os

import pytest
import torch
import transformers

from rlhf.models.loading.source import find_model


@pytest.mark.parametrize(("switch", "asked"), [(None, False), ("NO", False), ("1", True)])
def test_hub_kernels_are_fetched_only_if_asked_for(world, monkeypatch, switch, asked):
    seen = []

    def note(self, use_kernels, *args, **kwargs):
        seen.append((use_kernels, os.environ["USE_HUB_KERNELS"] == "1"))

    monkeypatch.setattr(transformers.PreTrainedModel, "set_use_kernels", note)
    monkeypatch.delenv("USE_HUB_KERNELS", raising=False)
    if switch:
        monkeypatch.setenv("USE_HUB_KERNELS", switch)
    source = find_model("model.path", str(world.model()), False)
    source.load(transformers.AutoModelForCausalLM, torch.float32)
    assert seen == [(asked, asked)] and os.environ.get("USE_HUB_KERNELS") == switch
