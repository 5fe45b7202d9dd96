"""What is timed: a model's shape with random weights, and seeded random prompts.

Random weights almost never stop, so every response runs to its limit, for every framework alike.
"""

import itertools
import resource
from dataclasses import dataclass
from pathlib import Path
from string import ascii_lowercase as LETTERS
from typing import Any

import numpy as np
import tokenizers
import torch
import transformers

PAD, BOS, EOS, FIRST_WORD = 0, 1, 2, 30
# GRPO samples as many responses as PPO, in groups, and has a reference model and a Python reward.
GROUP, KL_COEF = 8, 0.04


def length_reward(completions: list[str], **_: Any) -> list[float]:
    return [float(len(text) % 7) for text in completions]


@dataclass(frozen=True)
class Workload:
    family: str
    width: int
    layers: int
    heads: int
    kv_heads: int
    mlp: int
    vocabulary: int
    batch: int
    shortest: int  # prompt
    longest: int
    new_tokens: int

    def save(self, folder: Path) -> None:
        """A language model in folder/lm, and a reward model in folder/rm."""
        config = transformers.AutoConfig.for_model(
            self.family,
            hidden_size=self.width,
            num_hidden_layers=self.layers,
            num_attention_heads=self.heads,
            num_key_value_heads=self.kv_heads,
            intermediate_size=self.mlp,
            vocab_size=self.vocabulary,
            max_position_embeddings=4096,
            tie_word_embeddings=True,
            num_labels=1,
            **dict(
                zip(("pad_token_id", "bos_token_id", "eos_token_id"), (PAD, BOS, EOS), strict=True)
            ),
        )
        tokenizer = self.tokenizer()
        dtype = torch.bfloat16 if torch.cuda.is_available() else torch.float32
        for name, kind in (
            ("lm", "AutoModelForCausalLM"),
            ("rm", "AutoModelForSequenceClassification"),
        ):
            torch.manual_seed(0)
            getattr(transformers, kind).from_config(config, dtype=dtype).save_pretrained(
                folder / name
            )
            tokenizer.save_pretrained(folder / name)

    def tokenizer(self) -> Any:
        """Byte-level BPE in which every id from FIRST_WORD on is a word: " a", " b", ... " aa"."""
        spellings = (x for n in itertools.count(1) for x in itertools.product(LETTERS, repeat=n))
        words = [
            "Ġ" + "".join(x) for x in itertools.islice(spellings, self.vocabulary - FIRST_WORD)
        ]
        ids = {x: i for i, x in enumerate(["<pad>", "<bos>", "<eos>", "Ġ", *LETTERS, *words])}
        core = tokenizers.Tokenizer(tokenizers.models.BPE(ids, [(x[:-1], x[-1]) for x in words]))
        core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
        core.decoder = tokenizers.decoders.ByteLevel()
        special = {"pad_token": "<pad>", "eos_token": "<eos>", "unk_token": "<bos>"}
        return transformers.PreTrainedTokenizerFast(tokenizer_object=core, **special)

    def prompts(self, count: int) -> list[list[int]]:
        chance = np.random.default_rng(0)
        return [
            chance.integers(
                FIRST_WORD, self.vocabulary, chance.integers(self.shortest, self.longest + 1)
            ).tolist()
            for _ in range(count)
        ]

    def floor(self, trainer: str, flops: float, bandwidth: float) -> float:
        """Seconds of matrix work, plus decoding's reads of weights and cache. No attention."""
        kv = self.width * self.kv_heads // self.heads
        body = self.layers * self.width * (2 * self.width + 2 * kv + 3 * self.mlp)
        head, prompt = self.width * self.vocabulary, (self.shortest + self.longest) / 2
        row, scored = body * (prompt + self.new_tokens), head * self.new_tokens
        # A backward pass is two forward passes' work. A pair's or a group's prompt counts once.
        products = {
            "sft": 3 * (row + scored),
            "reward": 3 * (row + body * self.new_tokens),
            "ppo": body * prompt + 4 * (row + scored) + 5 * row,
            "grpo": body * prompt / GROUP + 4 * (row + scored - body * prompt * (1 - 1 / GROUP)),
        }[trainer]
        seconds = 2 * self.batch * products / flops
        if trainer in ("ppo", "grpo"):
            size = 2 if torch.cuda.is_available() else 4
            cache = self.batch * 2 * kv * self.layers * (prompt + self.new_tokens / 2)
            decode = max(
                2 * self.batch * (body + head) / flops, size * (body + head + cache) / bandwidth
            )
            seconds += self.new_tokens * decode
        return seconds


WORKLOADS = {
    "cpu": Workload("llama", 256, 6, 8, 4, 768, 49152, 16, 16, 96, 32),
    "summarize": Workload("llama", 2048, 16, 32, 8, 8192, 128256, 64, 128, 512, 64),  # Llama-3.2-1B
    "chat": Workload("qwen2", 896, 24, 14, 2, 4864, 151936, 128, 64, 256, 256),  # Qwen2.5-0.5B
}


def result(seconds: list[float], **more: Any) -> dict[str, Any]:
    """The first iteration is a warm-up. On a CPU, memory is the whole process's."""
    on_gpu = torch.cuda.is_available()
    peak = (
        torch.cuda.max_memory_allocated()
        if on_gpu
        else 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    )
    return {"seconds": float(np.median(seconds[1:])), "peak_gib": peak / 2**30, **more}
