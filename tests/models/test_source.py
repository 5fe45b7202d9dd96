import os

import pytest
import torch
import transformers

from rlhf.models.loading.source import find_model
from tests.support import tiny
from tests.support.ranks import error_of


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


def test_another_tokenizer_may_add_and_rename_tokens_but_not_move_them(world, tmp_path):
    source = find_model("model.path", str(world.model()), False)
    tiny.word_tokenizer([*tiny.WORDS[:-1], "renamed", "new"]).save_pretrained(tmp_path)
    assert len(source.tokenizer(str(tmp_path))) == len(tiny.WORDS) + 1
    tiny.word_tokenizer([*tiny.WORDS[:3], "new", *tiny.WORDS[3:]]).save_pretrained(tmp_path)
    assert "gives 'good' the id 4" in error_of(source.tokenizer, str(tmp_path))


def test_a_model_without_tokenizer_files_takes_any_tokenizer(world, tmp_path):
    transformers.MBartConfig().save_pretrained(tmp_path)  # its class makes up a vocabulary
    source = find_model("model.path", str(tmp_path), False)
    assert len(source.tokenizer(str(world.model()))) == len(tiny.WORDS)
