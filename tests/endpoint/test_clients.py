"""Programs that were written for OpenAI's API train as they are."""

import asyncio
import json
import subprocess
import sys
from functools import partial

import agents as sdk
import openai
import pytest

import rlhf
from tests.support import agents, endpoint, tiny
from tests.support.endpoint import TOOLS, user

ASKED = {"tools": TOOLS, "max_tokens": 6}
SCRIPT = """
import json, os, urllib.request
body = {"model": "policy", "messages": [{"role": "user", "content": "From a child."}]}
headers = {"Authorization": "Bearer " + os.environ["KEY"], "Content-Type": "application/json"}
url, data = os.environ["URL"] + "/chat/completions", json.dumps(body).encode()
with urllib.request.urlopen(urllib.request.Request(url, data, headers)) as response:
    print(json.load(response)["choices"][0]["message"])
"""


def answers(message):
    results = [
        {"role": "tool", "tool_call_id": x.id, "content": "3"} for x in message.tool_calls or ()
    ]
    return [message, *(results or [user("Go on.")])]


def plain(base_url, api_key, model, prompt, streams):
    messages = [user(prompt)]
    with openai.OpenAI(base_url=base_url, api_key=api_key, max_retries=0) as client:
        assert [x.id for x in client.models.list()] == [model]
        for _ in range(3):
            if streams:
                strict = [{"type": "function", "function": {"name": "add", "strict": True}}]
                asked = {"model": model, "messages": messages, "tools": strict}
                with client.chat.completions.stream(**asked) as stream:
                    reply = stream.get_final_completion()
            else:
                reply = client.chat.completions.create(model=model, messages=messages, **ASKED)
            messages += answers(reply.choices[0].message)
    return len(str(messages))


async def awaiting(base_url, api_key, model, prompt):
    async with openai.AsyncOpenAI(base_url=base_url, api_key=api_key, max_retries=0) as client:

        async def converse(messages):
            for _ in range(3):
                reply = await client.chat.completions.create(
                    model=model, messages=messages, **ASKED
                )
                messages += answers(reply.choices[0].message)
            return reply.usage.total_tokens

        return sum(await asyncio.gather(converse([user(prompt)]), converse([user("Help me.")])))


async def with_the_sdk(base_url, api_key, model, prompt, streams):
    async with openai.AsyncOpenAI(base_url=base_url, api_key=api_key, max_retries=0) as client:
        policy, tool = sdk.OpenAIChatCompletionsModel(model, client), sdk.function_tool(agents.add)
        agent = sdk.Agent(name="Adder", instructions="Add.", model=policy, tools=[tool])
        history, options = [], {"run_config": sdk.RunConfig(tracing_disabled=True), "max_turns": 50}
        for text in (prompt, "Go on."):
            if streams:
                result = sdk.Runner.run_streamed(agent, [*history, user(text)], **options)
                async for _ in result.stream_events():
                    pass
            else:
                result = await sdk.Runner.run(agent, [*history, user(text)], **options)
            history = result.to_input_list()
        return len(str(history))


def in_a_child(base_url, api_key, *_):
    variables = {"URL": base_url, "KEY": api_key}
    command = [sys.executable, "-S", "-c", SCRIPT]
    return len(subprocess.run(command, env=variables, check=True, capture_output=True).stdout)


PROGRAMS = {
    "sync": partial(plain, streams=False),
    "streaming": partial(plain, streams=True),
    "async": awaiting,
    "openai-agents": partial(with_the_sdk, streams=False),
    "openai-agents, streaming": partial(with_the_sdk, streams=True),
    "subprocess": in_a_child,
}


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    """Of one step, with a row for each program."""

    def agent(base_url, api_key, model, prompt, program):
        return PROGRAMS[program](base_url, api_key, model, prompt)

    sdk.set_tracing_disabled(True)
    folder, calls = tmp_path_factory.mktemp("run"), [agents.CALLS["sum"], endpoint.THOUGHT]
    model = agents.save_agent(folder / "model", calls=calls, favoured=calls)
    more = ["data.template=tools", "train.steps=1", f"train.batch_size={len(PROGRAMS)}"]
    more += ["rollout.max_new_tokens=1400", "numerics.exact=false", "grpo.samples=2"]
    config = rlhf.load_config("grpo", endpoint.settings("grpo", model, folder / "run", *more))
    rows = [{"prompt": "What is 1 + 2?", "program": name} for name in PROGRAMS]
    metrics = rlhf.GRPOTrainer(config, agent=agent, train_data=rows).fit().metrics
    assert metrics["precision/sampler_gap_max"] < 1e-4 and metrics["grad_norm"] > 0
    return tiny.read_rows(folder / "run/samples.jsonl")


@pytest.mark.parametrize(("row", "name"), list(enumerate(PROGRAMS)))
def test_a_program_trains_unchanged(samples, row, name):
    own = [sample for sample in samples if sample["row"] == row]
    assert len(own) == 2 and all(x["advantage"] for x in own)
    assert name == "subprocess" or '"role": "tool"' in json.dumps(own)
    for calls in (sample["calls"] for sample in own):  # what a client sends back is recognized
        is_empty = [not (x["reply"]["content"] or "tool_calls" in x["reply"]) for x in calls]
        drops_one = "openai-agents" in name and any(is_empty[:-1])  # from its history
        assert [x["parent"] for x in calls].count(None) == 1 + (name == "async") + drops_one
