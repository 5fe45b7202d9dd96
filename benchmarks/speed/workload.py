"""What is timed: a model, its prompts and its reward.

All but `real` have random weights and seeded random prompts. Random weights almost never stop, so
every response runs to its limit, for every framework alike, unless the workload makes them stop.
"""

import itertools
import json
import math
import resource
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from string import ascii_lowercase as LETTERS
from typing import Any

import numpy as np
import tokenizers
import torch
import transformers

PAD, BOS, EOS, FIRST_WORD = 0, 1, 2, 30
# GRPO samples as many responses as PPO, in groups, and has a reference model and a Python reward.
KL_COEF = 0.04


DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
DEVICE, DEFAULT_PRECISION = ("cuda", "bf16") if torch.cuda.is_available() else ("cpu", "fp32")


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
    trainers: tuple[str, ...] = ("ppo", "grpo", "sft", "reward")
    mean_response: int | None = None  # makes the stop token about that likely at every position
    outlier: int | None = None  # the length of one prompt in each batch
    reward_seconds: float = 0  # that GRPO's reward waits for each response, as for a server
    group: int = 8  # GRPO's responses to a prompt

    @property
    def lr(self) -> float:
        """At 1e-6, the reward's noise moves the chance of stopping by a tenth within 16 steps."""
        return 1e-9 if self.mean_response else 1e-6

    def config(self, **more: Any) -> Any:
        return transformers.AutoConfig.for_model(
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
            **more,
        )

    def save(self, folder: Path) -> None:
        """A language model in folder/lm, and a reward model in folder/rm if the family has one."""
        config, tokenizer = self.config(), self.tokenizer()
        dtype = DTYPES[DEFAULT_PRECISION]
        kinds = {"lm": "AutoModelForCausalLM"}
        if type(config) in transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING:
            kinds["rm"] = "AutoModelForSequenceClassification"
        for name, kind in kinds.items():
            torch.manual_seed(0)
            with torch.device(DEVICE):  # a CPU would take a minute to draw a GPU workload's weights
                model = getattr(transformers, kind).from_config(config, dtype=dtype).cpu()
            if self.mean_response and name == "lm":
                _make_stop_likely(model, 1 / self.mean_response)
            model.save_pretrained(folder / name)
            tokenizer.save_pretrained(folder / name)

    def reward(self) -> Callable[..., list[float]]:
        def length(completions: list[Any], **_: Any) -> list[float]:
            time.sleep(self.reward_seconds * len(completions))
            return [float(len(str(text)) % 7) for text in completions]

        return length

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

    def prompts(self, steps: int, batch: int) -> list[list[int]]:
        chance, prompts = np.random.default_rng(0), []
        for index in range(steps * batch):
            length = chance.integers(self.shortest, self.longest + 1)
            if self.outlier and index % batch == 0:
                length = self.outlier
            prompts.append(chance.integers(FIRST_WORD, self.vocabulary, length).tolist())
        return prompts

    def texts(self, folder: Path, steps: int, batch: int) -> list[Any]:
        """The prompts as a trainer's data has them. `folder` is that of `save`."""
        return self.tokenizer().batch_decode(self.prompts(steps, batch))

    def floor(
        self, trainer: str, machine: "Machine", prompt: float, response: float, steps: float
    ) -> float:
        """Seconds of matrix work, plus decoding's reads of weights and cache. No attention.

        Args:
            prompt: The mean tokens of a prompt, as `response` is of a response.
            steps: The tokens of the longest response.
        """
        body, head = self.body_weights(), self.width * self.vocabulary
        row, scored = body * (prompt + response), head * response
        # A backward pass is two forward passes' work. A pair's or a group's prompt counts once.
        matmuls = {
            "sft": 3 * (row + scored),
            "reward": 3 * body * (prompt + 2 * response),
            "ppo": body * prompt + 4 * (row + scored) + 5 * row,
            "grpo": 5 * body * prompt / self.group + 4 * (body * response + scored),
        }[trainer]
        seconds = 2 * self.batch * matmuls / machine.flops
        if trainer in ("ppo", "grpo"):
            cache = self.batch * response * self.cached(prompt + response / 2)
            seconds += max(
                2 * self.batch * response * (body + head) / machine.flops,
                machine.element_size * (steps * (body + head) + cache) / machine.bandwidth,
            )
        return seconds

    def body_weights(self) -> int:
        with torch.device("meta"):
            layers = transformers.AutoModelForCausalLM.from_config(self.config()).model.layers
        return sum(x.numel() for x in layers.parameters() if x.dim() == 2)

    def cached(self, tokens: float) -> float:
        """The elements of the cache that a decode step reads, for a row of so many tokens."""
        return 2 * self.width * self.kv_heads // self.heads * self.layers * tokens


class HybridWorkload(Workload):
    """Shaped like Qwen3.5-0.8B: of four layers, three have linear attention, twice as wide."""

    def config(self, **more: Any) -> Any:
        heads = 2 * self.width // 128
        return super().config(linear_num_key_heads=heads, linear_num_value_heads=heads, **more)

    def cached(self, tokens: float) -> float:
        state, keys = 2 * self.width * 128, self.kv_heads * self.config().head_dim
        return self.layers * (3 * state + 2 * keys * tokens) / 4


class ConvolutionWorkload(Workload):
    """As in LFM2, most layers have a short convolution in place of attention."""

    def config(self, **more: Any) -> Any:
        kinds = ["conv", "conv", "full_attention"] * (self.layers // 3)
        return super().config(layer_types=kinds, block_auto_adjust_ff_dim=False, **more)


class ExpertsWorkload(Workload):
    """A token takes two of eight experts."""

    def config(self, **more: Any) -> Any:
        size = self.width // self.heads
        return super().config(num_local_experts=8, num_experts_per_tok=2, head_dim=size, **more)


class RealWorkload(Workload):
    """SmolLM2-135M-Instruct, asked the questions in folder/questions.jsonl."""

    def save(self, folder: Path) -> None:
        for kind in (transformers.AutoModelForCausalLM, transformers.AutoTokenizer):
            loaded = kind.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
            loaded.save_pretrained(folder / "lm")

    def texts(self, folder: Path, steps: int, batch: int) -> list[Any]:
        lines = (folder / "questions.jsonl").read_text().splitlines()[: steps * batch]
        return [[{"role": "user", "content": json.loads(x)["question"]}] for x in lines]


@dataclass(frozen=True)
class Machine:
    flops: float  # a second, by the fastest matmul that it has in the dtype
    bandwidth: float  # bytes a second
    element_size: int


@torch.no_grad()
def _make_stop_likely(model: Any, probability: float) -> None:
    """Give all embeddings a common first component, and the stop token more of it."""
    embeddings = model.get_input_embeddings().weight
    embeddings[:, 0] = 0.5
    hidden = model.base_model(torch.arange(FIRST_WORD, 200)[None]).last_hidden_state[0]
    embeddings[EOS, 0] += math.log(probability * len(embeddings)) / hidden[:, 0].mean()


_CPU = Workload("llama", 256, 6, 8, 4, 768, 49152, 16, 16, 96, 32)
_MANY = replace(_CPU, batch=256, shortest=8, longest=24, new_tokens=8, trainers=("ppo",))
_GRPO_ON_CPU = (49152, 16, 16, 96, 32, ("grpo",))
WORKLOADS = {
    "cpu": _CPU,
    "real": RealWorkload("llama", 576, 30, 9, 3, 1536, 49152, 16, 0, 0, 128, ("grpo",)),
    "hybrid": HybridWorkload(
        "qwen3_5_text", 512, 16, 4, 1, 1792, 49152, 16, 64, 128, 128, ("grpo",)
    ),
    "small-hybrid": HybridWorkload("qwen3_5_text", 256, 4, 2, 1, 768, *_GRPO_ON_CPU),
    "lfm2": ConvolutionWorkload("lfm2", 256, 6, 8, 4, 768, *_GRPO_ON_CPU),
    "gpt-oss": ExpertsWorkload("gpt_oss", 256, 6, 8, 4, 384, *_GRPO_ON_CPU),
    "experts": ExpertsWorkload("mixtral", 256, 6, 8, 4, 384, *_GRPO_ON_CPU),
    "uneven": replace(
        _CPU, batch=32, new_tokens=128, trainers=("grpo",), mean_response=24, outlier=512
    ),
    # A step's longest response has about eight times the median's tokens.
    "long-tail": replace(
        _CPU, vocabulary=8192, batch=128, new_tokens=256, trainers=("grpo",), mean_response=32
    ),
    "long-prompt": Workload(
        "llama", 256, 2, 8, 4, 768, 8192, 16, 3000, 3000, 16, ("grpo",), group=16
    ),
    "slow-reward": replace(_CPU, trainers=("grpo",), reward_seconds=0.02),
    "short-prompts": _MANY,
    "one-long-prompt": replace(_MANY, outlier=2000),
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
