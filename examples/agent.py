"""Train an agent that is written against the `openai` client, and that summarizes its history.

    pip install openai
    python examples/agent.py runs/agent

The task and the SFT are those of multiply.py. Once the tool has answered, the agent starts a new
conversation from a summary, and both calls are trained. It runs on a laptop's CPU.
"""

import json
import sys

import openai
import pydantic
from multiply import GRPO, multiply, questions, teach_the_format
from openai.types.chat import ChatCompletionMessageFunctionToolCall
from transformers.utils import get_json_schema

import rlhf
from rlhf.rewards import numeric_match

TOOLS = [get_json_schema(multiply)]
SETTINGS = ["train.steps=12", *GRPO]


def result_of(call: ChatCompletionMessageFunctionToolCall) -> str:
    if call.function.name != "multiply":
        return "There is no such tool."
    try:
        return str(pydantic.validate_call(multiply)(**json.loads(call.function.arguments)))
    except ValueError:
        return "The arguments are wrong."


def solve(base_url: str, api_key: str, model: str, prompt: str) -> None:
    """It returns no reward, so `numeric_match` scores its last reply."""
    with openai.OpenAI(base_url=base_url, api_key=api_key) as client:
        messages = [{"role": "user", "content": prompt}]
        reply = client.chat.completions.create(model=model, messages=messages, tools=TOOLS)
        if calls := reply.choices[0].message.tool_calls:
            result = result_of(calls[0])
            summary = f"Question: {prompt}\nThe tool's result: {result}\nCopy the result."
            messages = [{"role": "user", "content": summary}]
            client.chat.completions.create(model=model, messages=messages)


def learn_the_task(model: str, output_dir: str, *more: str) -> rlhf.RunResult:
    settings = [f"model.path={model}", f"output_dir={output_dir}", *SETTINGS, *more]
    return rlhf.GRPOTrainer(
        rlhf.load_config("grpo", settings),
        agent=solve,
        reward=numeric_match,
        train_data=questions(1000, seed=1),
        eval_data=questions(100, seed=2),
    ).fit()


if __name__ == "__main__":
    folder = sys.argv[1]
    learn_the_task(teach_the_format(f"{folder}/sft"), f"{folder}/grpo")
