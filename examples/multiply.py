"""Teach a small model to use a tool for products that it can't work out itself.

    python examples/multiply.py runs/multiply

A short SFT shows the format of a call, with other tools, in a third of its conversations. It shows
neither `multiply` nor when a call is needed. GRPO learns both from a reward for the right answer.
It runs on a laptop's CPU.
"""

import random
import sys

from transformers.utils import get_json_schema

import rlhf
from rlhf.rewards import numeric_match

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GRPO = ["train.batch_size=6", "grpo.samples=4", "kl.coef=0"]
GRPO += ["optimizer.lr=2e-5", "optimizer.schedule=constant", "checkpoint.every=null"]
GRPO += ["rollout.max_new_tokens=96", "env.max_turns=2"]


def multiply(a: int, b: int) -> int:
    """Multiply two numbers.

    Args:
        a: The first.
        b: The second.
    """
    return a * b


def questions(count: int, seed: int) -> list[dict[str, str]]:
    chance = random.Random(seed)
    pairs = [(chance.randint(100, 9999), chance.randint(100, 999)) for _ in range(count)]
    return [{"prompt": f"What is {a} times {b}?", "answer": str(a * b)} for a, b in pairs]


def demonstration(chance: random.Random, name: str, calls: bool) -> dict[str, object]:
    """A conversation in which the tool `name` is on offer."""
    word = {"add": "plus", "subtract": "minus"}[name]
    a, b = chance.randint(1000, 9999), chance.randint(100, 999)
    result = str(a + b if name == "add" else a - b)
    call = {"type": "function", "function": {"name": name, "arguments": {"a": a, "b": b}}}
    calling = [
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "name": name, "content": result},
    ]
    question = {"role": "user", "content": f"What is {a} {word} {b}?"}
    messages = [question, *(calling if calls else []), {"role": "assistant", "content": result}]
    tool = get_json_schema(multiply)  # the other tools have the same parameters
    tool["function"] |= {"name": name, "description": f"{name.capitalize()} two numbers."}
    return {"messages": messages, "tools": [tool]}


def teach_the_format(output_dir: str) -> str:
    chance = random.Random(0)
    rows = [
        demonstration(chance, name, calls=index % 3 == 0)
        for name in ("add", "subtract")
        for index in range(24)
    ]
    settings = [f"model.path={MODEL}", f"output_dir={output_dir}", "data.template=tools"]
    settings += ["train.batch_size=6", "optimizer.lr=1e-4", "checkpoint.every=null"]
    rlhf.SFTTrainer(rlhf.load_config("sft", settings), train_data=rows).fit()
    return f"{output_dir}/hf"


def learn_the_task(model: str, output_dir: str, *more: str) -> rlhf.RunResult:
    settings = [f"model.path={model}", f"output_dir={output_dir}", "train.steps=8", *GRPO]
    return rlhf.GRPOTrainer(
        rlhf.load_config("grpo", [*settings, *more]),
        tools=[multiply],
        reward=numeric_match,
        train_data=questions(1000, seed=1),
        eval_data=questions(100, seed=2),
    ).fit()


if __name__ == "__main__":
    folder = sys.argv[1]
    learn_the_task(teach_the_format(f"{folder}/sft"), f"{folder}/grpo")
