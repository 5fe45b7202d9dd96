"""Agents that talk to the endpoint in plain HTTP, and note the ids that it showed them.

They don't import `openai`, which would cost each rank a second.
"""

import http.client
import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from urllib.parse import urlsplit

from transformers.utils import get_json_schema

from rlhf.chat.templates import TOOLS_IN_DIALOGUE
from tests.support import agents, tiny

THOUGHT, MALFORMED = "<think>hm</think>", '<tool_call>{"name":"add",</tool_call>'
TOOLS = [get_json_schema(agents.add)]
# Like Qwen3's, it drops the reasoning of earlier turns.
FORGETFUL = "{{ motto }}{% if reasoning_effort %}Effort: {{ reasoning_effort }}. {% endif %}" + (
    TOOLS_IN_DIALOGUE.replace(
        "{% if message['reasoning_content'] %}",
        "{% if message['reasoning_content'] and loop.last and not add_generation_prompt %}",
    )
)
SEEN = []  # each `Talk` that `by_row` has finished in this process


def save_model(folder, family="llama", classifier=False):
    """It also reasons, and writes malformed calls."""
    calls = [*agents.CALLS.values(), THOUGHT, MALFORMED]
    agents.save_agent(folder, family, calls, classifier, favoured=[THOUGHT, "<eos>", "a", "b"])
    (folder / "chat_template.jinja").write_text(FORGETFUL)
    return folder


def settings(trainer, model, run, *more):
    usual = [x for x in agents.settings(trainer, model, run) if not x.startswith("env.max_turns")]
    return [*usual, *more]


def write_rows(path, shapes):
    rows = [row | {"shape": x} for row, x in zip(agents.rows(len(shapes)), shapes, strict=True)]
    return tiny.write_rows(path, rows)


def send(base_url, key, body=None, route="/chat/completions"):
    """The status and the JSON of the answer. A body of bytes is sent as it is."""
    url, headers = urlsplit(base_url), {"Content-Type": "application/json"}
    assert url.hostname == "127.0.0.1"
    if key is not None:
        headers["Authorization"] = f"Bearer {key}"
    data = body if body is None or isinstance(body, bytes) else json.dumps(body)
    with closing(http.client.HTTPConnection(url.netloc, timeout=120)) as connection:
        connection.request("GET" if body is None else "POST", url.path + route, data, headers)
        response = connection.getresponse()
        return response.status, json.loads(response.read())


def user(text):
    return {"role": "user", "content": text}


@dataclass(eq=False)
class Call:
    messages: list
    reply: dict
    finish_reason: str
    prompt: list
    written: list
    logprobs: list
    parent: "Call | None"

    @property
    def depth(self):
        return self.parent.depth + 1 if self.parent else 0

    @property
    def ids(self):
        return self.prompt + self.written


class Refused(Exception):
    """Its arguments are the status and the error."""


class Talk:
    """One episode, as its agent sees it."""

    def __init__(self, base_url, api_key, number=0):
        self.base_url, self.key, self.number, self.calls = base_url, api_key, number, []

    def choices(self, messages, parent=None, **more):
        body = {"model": "policy", "messages": messages, "max_tokens": 6}
        body |= {"return_token_ids": True, "logprobs": True}
        status, answer = send(self.base_url, self.key, body | more)
        if status != 200:
            raise Refused(status, answer["error"])
        calls = [
            Call(
                *(messages, x["message"], x["finish_reason"], answer["prompt_token_ids"]),
                *(x["token_ids"], [y["logprob"] for y in x["logprobs"]["content"]], parent),
            )
            for x in answer["choices"]
        ]
        self.calls += calls
        return calls

    def ask(self, text, **more):
        return self.choices([user(text)], **more)[0]

    def go_on(self, call, text="Go on.", **more):
        """Like most agents, it doesn't send the reasoning back."""
        reply = {k: x for k, x in call.reply.items() if k in ("role", "content", "tool_calls")}
        results = [
            {"role": "tool", "tool_call_id": x["id"], "content": "3"}
            for x in reply.get("tool_calls") or ()
        ]
        return self.choices([*call.messages, reply, *results, user(text)], call, **more)[0]

    @property
    def reward(self):
        return sum(sum(call.written) for call in self.calls) % 7 / 2 - 1.25

    def branches(self):
        """The ids and mask of each, as the manual defines them."""
        leaves = [x for x in self.calls if all(y.parent is not x for y in self.calls)]
        rows, trained = [], set()
        for leaf in sorted(leaves, key=lambda x: (-x.depth, -len(x.ids))):
            mask, call = [False] * len(leaf.ids), leaf
            while call and call not in trained:
                mask[len(call.prompt) : len(call.ids)] = [True] * len(call.written)
                trained.add(call)
                call = call.parent
            rows.append((leaf.ids, mask))
        return rows


def once(talk, prompt):
    talk.ask(prompt)


def appended(talk, prompt):
    call = talk.ask(prompt, tools=TOOLS)
    for _ in range(2):
        call = talk.go_on(call, tools=TOOLS)


def retried(talk, prompt):
    first = talk.ask(prompt)
    talk.go_on(first, "No.")
    talk.go_on(first, "No.")
    talk.go_on(talk.go_on(first, "Once more, in the longest branch."))


def summarized(talk, prompt):
    last = talk.go_on(talk.ask(prompt))
    talk.go_on(talk.ask(f"So far: {len(last.written)} tokens."))


def parallel(talk, prompt):
    first = talk.ask(prompt)
    with ThreadPoolExecutor(4) as pool:
        helpers = [pool.submit(talk.ask, "Help me.", seed=seed) for seed in (1, 2)]
        forks = [pool.submit(talk.go_on, first, "Part " + "I" * size) for size in (1, 12)]
    for future in helpers + forks:
        future.result()
    talk.ask("Sum up.")


SHAPES = {x.__name__: x for x in (once, appended, retried, summarized, parallel)}
TREES = ["appended", "retried", "summarized", "parallel"]
BY_ROW = f"env.agent={__name__}:by_row"


def by_row(base_url, api_key, prompt, number, shape):
    talk = Talk(base_url, api_key, number)
    SHAPES[shape](talk, prompt)
    SEEN.append(talk)
    return talk.reward
