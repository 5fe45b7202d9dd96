"""Check that cost follows the work: the CPU time at a length, and at ten times that.

    python benchmarks/lengths.py [MODEL]

It times tokenizing a conversation for SFT, with MODEL's chat template and with one that drops the
reasoning of earlier turns, and looking for stop strings in a response as it grows token by token.
Only MODEL's tokenizer is used. It fails if ten times the length costs over twelve times as much.
"""

import random
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import transformers

from rlhf.chat.encoder import Chat
from rlhf.sampler.active import ActiveRequest
from rlhf.sampler.interface import Request
from rlhf.sampler.params import SamplingParams

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LARGEST_RATIO, REPEATS = 12, 7
WORDS = ["the", "train", "leaves", "at", "nine", "and", "arrives", "42", "minutes", "later."]
REASONING_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if loop.last and m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n<think>{% endif %}"
)

Work = Callable[[], object]


def text(chance: random.Random, words: int) -> str:
    return " ".join(chance.choices(WORDS, k=words))


def tokenizing(chat: Chat, with_reasoning: bool, turns: int) -> Work:
    """A turn is a question and its answer, of 30 words each."""
    chance, messages = random.Random(0), []
    for _ in range(turns):
        answer = {"role": "assistant", "content": text(chance, 30)}
        if with_reasoning:
            answer["reasoning_content"] = text(chance, 30)
        messages += [{"role": "user", "content": text(chance, 30)}, answer]
    return partial(chat.encode, messages)


def looking_for_stop_strings(tokenizer: Any, tokens: int) -> Work:
    ids = tokenizer(text(random.Random(0), tokens))["input_ids"][:tokens]
    params = SamplingParams([], tokenizer.decode, ["\nQuestion:", "</answer>"])

    def grow() -> None:
        response = ActiveRequest(Request(0, np.array([0]), (0,), tokens), params)
        for token in ids:
            response.extend([[token, 0.0, 1]])

    return grow


def cpu_seconds(short: Work, long: Work) -> list[float]:
    """The least of several runs of each. They alternate, so that both meet the same machine."""
    times = []
    for work in (short, long) * REPEATS:
        start = time.process_time()
        work()
        times.append(time.process_time() - start)
    return [min(times[0::2]), min(times[1::2])]


def main(model: str = MODEL) -> int:
    own, reasoning = (transformers.AutoTokenizer.from_pretrained(model) for _ in range(2))
    reasoning.chat_template = REASONING_TEMPLATE
    own.model_max_length = reasoning.model_max_length = sys.maxsize  # or it warns of long texts
    cases = [
        ("Tokenizing", "turns", 20, partial(tokenizing, Chat(own), False)),
        ("Tokenizing, with reasoning", "turns", 20, partial(tokenizing, Chat(reasoning), True)),
        ("Stop strings", "tokens", 400, partial(looking_for_stop_strings, own)),
    ]
    ratios = []
    for name, unit, length, make in cases:
        short, long = cpu_seconds(make(length), make(10 * length))
        ratios.append(long / short)
        print(
            f"{name}: {1000 * short:.1f} ms for {length} {unit}, "
            f"{1000 * long:.1f} ms for {10 * length}: {ratios[-1]:.1f} times"
        )
    return int(max(ratios) > LARGEST_RATIO)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
