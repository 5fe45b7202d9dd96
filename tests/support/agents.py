"""A tiny model that takes turns and calls tools at random, with a tool and an environment for it.

Each call is a single token, and a few tokens are far likelier than the rest. So a model with random
weights writes well-formed calls, malformed ones and plain words, and ends its turns soon.
"""

import random
import time

import torch

from tests.support import tiny

CALLS = {
    "sum": '<tool_call>{"name":"add","arguments":{"a":1,"b":2}}</tool_call>',
    "other sum": '<tool_call>{"name":"add","arguments":{"a":30,"b":4}}</tool_call>',
    "raising": '<tool_call>{"name":"add","arguments":{"a":-1,"b":0}}</tool_call>',
    "unknown": '<tool_call>{"name":"nope","arguments":{}}</tool_call>',
}
WORD = "ab"  # a token of its own, which the model also spells as "a" and "b"


def save_agent(folder, family="llama", calls=None, classifier=False, favoured=()):
    calls = CALLS.values() if calls is None else calls
    tokenizer = tiny.byte_tokenizer()
    tokenizer.add_tokens([*calls, WORD])
    model = tiny.make_model(
        family, classifier, vocab_size=len(tokenizer), max_position_embeddings=2048
    )
    likely = tokenizer.convert_tokens_to_ids([*calls, WORD, "a", "b"])
    with torch.no_grad():  # every token has a large first channel, which the head reads as a bias
        embeddings = model.get_input_embeddings().weight
        head = embeddings if classifier else model.get_output_embeddings().weight
        embeddings[:, 0] = head[:, 0] = 20
        head[likely, 0], head[tiny.EOS, 0] = 21.5, 21.7
        head[tokenizer.convert_tokens_to_ids(list(favoured)), 0] += 0.3
    return tiny.save_model(folder, model, tokenizer)


def settings(trainer, model, run, *more):
    chosen = [f"model.path={model}", f"output_dir={run}", "precision=fp32", "optimizer.lr=1e-3"]
    chosen += ["train.steps=2", "train.batch_size=4", "optimizer.schedule=constant"]
    chosen += ["optimizer.warmup=0", "rollout.max_new_tokens=600", "env.max_turns=3"]
    chosen += ["data.max_length=600", "checkpoint.every=null"]
    chosen += ["grpo.samples=3"] * (trainer == "grpo")
    return [*chosen, *more]


def rows(count=8):
    return [{"prompt": f"Question {index}?", "number": index} for index in range(count)]


def add(a: int, b: int) -> int:
    """Add.

    Args:
        a: One.
        b: Two.
    """
    if a < 0:
        raise ValueError("only natural numbers")
    return a + b


class Counting:
    """Rewards each "a". A row's number says how many turns it lasts, so that ranks differ."""

    def reset(self, number):
        self.turns = self.turns_left = 1 + number % 3
        return f"You have {self.turns_left} turns."

    def step(self, text):
        self.turns_left -= 1
        return f"{len(text)} letters <eos>", text.count("a") / 4, self.turns_left == 0


class Jittery(Counting):
    """Gives the same answers, at unforeseeable times."""

    def step(self, text):
        time.sleep(random.SystemRandom().uniform(0, 0.03))
        return super().step(text)


def last_turn_length(responses):
    return [len(response) % 3 - 1.0 for response in responses]
