"""What the endpoint answers. One run stays open, and each test is the agent of one episode."""

import itertools
import json
import queue
import threading
from urllib.parse import urlsplit

import openai
import psutil
import pytest
from openai.types import ErrorObject, Model
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from rlhf.environments.agent import AgentSession
from rlhf.sampler.paged import PagedSampler
from tests.support import agents, endpoint, tiny
from tests.support.endpoint import MALFORMED, THOUGHT, TOOLS, Refused, Talk, send, user
from tests.support.ranks import opened

HELLO = {"model": "policy", "messages": [user("Hello.")], "max_tokens": 6}
TURN_TOKENS, NEW_TOKENS, MAX_LENGTH = 8, 200, 600


@pytest.fixture(scope="module")
def play(model, data, tmp_path_factory):
    """Runs a function of a `Talk` as an agent, raises what it raised, and returns the episode."""
    scripts, errors = [], []

    def agent(base_url, api_key, number):
        talk = Talk(base_url, api_key)
        try:
            if number == 0:
                scripts.pop()(talk)
        except BaseException as error:
            errors.append(error)
        if not talk.calls:  # or the episode would be left out
            talk.ask("Anything.")
        return 1.0

    more = [f"data.train={data}", "env.max_turns=500", f"env.max_turn_tokens={TURN_TOKENS}"]
    more += [f"rollout.max_new_tokens={NEW_TOKENS}", f"data.max_length={MAX_LENGTH}"]
    settings = endpoint.settings("ppo", model, tmp_path_factory.mktemp("run"), *more)
    with opened("ppo", settings, agent=agent) as (rl, _):

        def play(script):
            scripts.append(script)
            rollout = rl.actor.rollout(rl.data.train.prompts([0]), 1)
            if errors:
                raise errors.pop()
            return rollout.episodes[0]

        yield play


def error_of(talk, body, status=400, **more):
    found, answer = send(talk.base_url, more.pop("key", talk.key), body, **more)
    assert found == status, (str(body)[:200], answer)
    assert talk.key not in str(answer)
    return ErrorObject.model_validate(answer["error"], strict=True)


def find(talk, is_wanted, **more):
    """A reply of the kind that a test needs, whose text no other reply has."""
    for index in range(8):
        calls = talk.choices([user(f"Try {index}.")], n=32, **more)
        texts = [(x.reply["content"], len(x.reply.get("tool_calls") or ())) for x in calls]
        for call, text in zip(calls, texts, strict=True):
            if is_wanted(call) and texts.count(text) == 1:
                return call
    raise AssertionError("the model wrote no such reply")


def continues(call, parent):
    return call.prompt[: len(parent.ids)] == parent.ids


def test_replies_have_openais_types_and_tell_what_was_sampled(play, tokenizer):
    @play
    def episode(talk):
        body = HELLO | {"tools": TOOLS, "n": 48, "logprobs": True, "top_logprobs": 0}
        _, answer = send(talk.base_url, talk.key, body | {"return_token_ids": True})
        reply = ChatCompletion.model_validate(answer, strict=True)
        text = tokenizer.apply_chat_template(
            HELLO["messages"], TOOLS, add_generation_prompt=True, tokenize=False
        )
        assert reply.prompt_token_ids == tokenizer.encode(text) and reply.model == "policy"
        assert [choice.index for choice in reply.choices] == list(range(48))
        usage, written = reply.usage, sum(len(x.token_ids) for x in reply.choices)
        assert (usage.prompt_tokens, usage.completion_tokens) == (
            len(reply.prompt_token_ids),
            written,
        )
        assert usage.total_tokens == usage.prompt_tokens + written
        assert {x.finish_reason for x in reply.choices} == {"stop", "length", "tool_calls"}
        for choice in reply.choices:
            tokens, message = tokenizer.convert_ids_to_tokens(choice.token_ids), choice.message
            assert len(choice.logprobs.content) == len(tokens)
            if choice.finish_reason == "length":
                assert len(tokens) == 6 and tokens[-1] != "<eos>" and not message.tool_calls
                continue
            assert tokens[-1] == "<eos>"
            assert bool(message.tool_calls) == (choice.finish_reason == "tool_calls")
            if THOUGHT in tokens[1:]:
                continue
            assert getattr(message, "reasoning_content", None) == (
                "hm" if THOUGHT in tokens else None
            )
            assert (message.content or "").count(MALFORMED) == tokens.count(MALFORMED)
            wanted = [json.loads(x[11:-12]) for x in tokens if x in agents.CALLS.values()]
            functions = [x.function for x in message.tool_calls or ()]
            assert [
                {"name": x.name, "arguments": json.loads(x.arguments)} for x in functions
            ] == wanted
        ids = [x.id for choice in reply.choices for x in choice.message.tool_calls or ()]
        assert len(set(ids)) == len(ids)

        _, plain = send(talk.base_url, talk.key, HELLO)
        assert ChatCompletion.model_validate(plain, strict=True).choices[0].logprobs is None
        assert "token_ids" not in str(plain) and plain["id"] != reply.id
        _, models = send(talk.base_url, talk.key, route="/models")
        assert [Model.model_validate(x, strict=True).id for x in models["data"]] == ["policy"]


def test_a_stream_adds_up_to_the_plain_reply(play):
    asked, replies = HELLO | {"tools": TOOLS, "n": 16, "logprobs": True}, []

    def client(talk):
        return openai.OpenAI(base_url=talk.base_url, api_key=talk.key, max_retries=0)

    def streaming(talk):
        with client(talk).chat.completions.with_streaming_response.create(
            **asked, stream=True, stream_options={"include_usage": True}
        ) as response:
            assert response.headers["content-type"].startswith("text/event-stream")
            *events, done = (x.removeprefix("data: ") for x in response.iter_lines() if x)
        chunks = [ChatCompletionChunk.model_validate_json(x, strict=True) for x in events]
        assert done == "[DONE]" and len({x.id for x in chunks}) == 1
        assert chunks[-1].choices == [] and all(x.usage is None for x in chunks[:-1])
        state = openai.lib.streaming.chat.ChatCompletionStreamState()
        for chunk in chunks:
            state.handle_chunk(chunk)
        replies.append(state.current_completion_snapshot)
        assert all(x.choices for x in client(talk).chat.completions.create(**HELLO, stream=True))

    def facts(choice):
        message = choice.message
        calls = [(x.id, x.function.name, x.function.arguments) for x in message.tool_calls or ()]
        texts = message.role, message.content or "", getattr(message, "reasoning_content", None)
        return texts, calls, choice.finish_reason, [x.logprob for x in choice.logprobs.content]

    play(streaming)
    play(lambda talk: replies.append(client(talk).chat.completions.create(**asked)))
    streamed, plain = replies
    assert list(map(facts, streamed.choices)) == list(map(facts, plain.choices))
    assert streamed.usage == plain.usage and any(x.message.tool_calls for x in plain.choices)


def test_a_continuation_keeps_the_spelling_and_the_reasoning(play, tokenizer):
    a, b, thought = tokenizer.convert_tokens_to_ids(["a", "b", THOUGHT])

    @play
    def episode(talk):
        spelled = find(talk, lambda x: (a, b) in itertools.pairwise(x.written))
        assert continues(talk.go_on(spelled), spelled)
        reasoned = find(talk, lambda x: x.written[0] == thought and x.finish_reason == "stop")
        assert continues(talk.go_on(reasoned), reasoned)
        calling = find(
            talk, lambda x: thought in x.written and x.reply.get("tool_calls"), tools=TOOLS
        )
        answered = talk.go_on(calling, tools=TOOLS)
        assert continues(answered, calling)
        assert tokenizer.decode(answered.prompt[len(calling.ids) :]).startswith("\n\nTool: 3")
        for role in ("user", "system"):  # with the reply just as it came
            history = [*reasoned.messages, reasoned.reply, {"role": role, "content": "<eos>!"}]
            (call,) = talk.choices(history)
            seam = call.prompt[len(reasoned.ids) :]
            assert continues(call, reasoned) and tiny.EOS not in seam
            assert tokenizer.decode(seam) == f"\n\n{role.title()}: <eos>!\n\nAssistant:"
        assert tiny.EOS not in talk.ask("<eos>").prompt


def test_other_histories_are_new_roots(play, tokenizer):
    @play
    def episode(talk):
        first = talk.ask("Hello.")
        talk.go_on(first)
        talk.go_on(first)
        talk.ask("Hello.")
        talk.go_on(first, tools=TOOLS)
        edited = [user("Hello."), {"role": "assistant", "content": "Edited."}, user("Go on.")]
        text = tokenizer.apply_chat_template(edited, add_generation_prompt=True, tokenize=False)
        assert talk.choices(edited)[0].prompt == tokenizer.encode(text)

    parents = [x["parent"] for x in episode.calls]
    (first,) = set(parents) - {None}
    assert parents.count(first) == 2 and len(parents) == 6
    assert episode.calls[first]["messages"] == [user("Hello.")]
    assert [x["messages"][-1] for x in episode.calls if x["parent"] == first] == [
        user("Go on.")
    ] * 2


def test_a_stop_ends_a_reply_and_is_kept_only_if_it_is_sent_back(play, tokenizer):
    @play
    def episode(talk):
        def is_cut(call):
            text = tokenizer.decode(call.written)
            return text.endswith("b") and len(text) > 2 and "think" not in text

        call = find(talk, is_cut, stop=["b", "never"])
        text = tokenizer.decode(call.written)
        assert (call.reply["content"], call.finish_reason) == (text[:-1], "stop")
        assert all("b" not in (x.reply["content"] or "") for x in talk.calls)
        for said in (text, text[:-1]):
            history = [*call.messages, {"role": "assistant", "content": said}, user("Go on.")]
            found = tokenizer.decode(talk.choices(history, stop="b")[0].prompt)
            assert found.startswith(f"{tokenizer.decode(call.prompt)}{said}<eos>")


def test_the_parameters_of_tools(play, tokenizer):
    calls = tokenizer.convert_tokens_to_ids(list(agents.CALLS.values()))

    @play
    def episode(talk):
        found = talk.choices(HELLO["messages"], n=24, tools=TOOLS, tool_choice="none")
        assert not any(x.reply.get("tool_calls") for x in found)
        strict = [TOOLS[0] | {"function": TOOLS[0]["function"] | {"strict": True}}]
        shown = tokenizer.decode(talk.ask("Hello.", tools=strict, tool_choice="auto").prompt)
        assert '"strict":true' in shown

        def has_several(call):
            return call.finish_reason == "tool_calls" and sum(x in calls for x in call.written) > 1

        call = find(talk, has_several, tools=TOOLS, parallel_tool_calls=False)
        assert len(call.reply["tool_calls"]) == 1
        assert not continues(talk.go_on(call, tools=TOOLS), call)


def test_the_template_gets_its_variables(play, tokenizer):
    @play
    def episode(talk):
        call = talk.ask("Hi.", reasoning_effort="low", chat_template_kwargs={"motto": "Onward. "})
        assert tokenizer.decode(call.prompt) == "Onward. Effort: low. User: Hi.\n\nAssistant:"
        parts = [{"type": "text", "text": "Hi."}]
        assert talk.choices([user(parts)])[0].prompt == talk.ask("Hi.").prompt


def test_random_numbers_follow_from_the_request_and_the_runs_temperature_is_used(play, notes):
    def replies(*requests):
        talks = []
        play(lambda talk: talks.extend(talk.choices([user(x)], n=8, **y) for x, y in requests))
        return [[(x.written, x.logprobs) for x in calls] for calls in talks]

    one, again, seeded, other = replies(("A", {}), ("A", {}), ("A", {"seed": 5}), ("B", {}))
    assert one != again != seeded != one
    assert replies(("A", {}), ("B", {}), ("A", {"seed": 5})) == [one, other, seeded]
    harmless = {"user": "u", "metadata": {"k": "v"}, "store": False, "service_tier": "auto"}
    harmless |= {"safety_identifier": "s", "prompt_cache_key": "k", "prompt_cache_retention": "24h"}
    assert replies(("A", harmless | {"temperature": 1, "top_p": 1, "stop": None})) == [one]
    assert "temperature" not in "".join(notes)
    assert replies(("A", {"temperature": 0}), ("A", {"temperature": 0})) == [one, again]
    assert sum("temperature" in note for note in notes) == 1


REFUSED = {
    "top_p": [0.5],
    "top_k": [5],
    "top_logprobs": [2],
    "frequency_penalty": [0.5],
    "presence_penalty": [0.5],
    "logit_bias": [{"5": 10}],
    "response_format": [{"type": "json_object"}],
    "tool_choice": ["required", {"type": "function", "function": {"name": "add"}}],
    "no_such_thing": [1],
    "n": [0, 1.5, "2"],
    "max_tokens": [0, -1, "many"],
    "seed": ["x", [1]],
    "temperature": ["hot"],
    "stop": [5, [5]],
    "stream": ["maybe"],
    "chat_template_kwargs": [[1], {"messages": []}],
    "tools": ["add", [5], [{"type": "function"}], [{"type": "function", "function": {"name": 5}}]],
    "messages": [
        *(None, [], "Hello.", [5], [{"content": "a"}], [{"role": "king", "content": "a"}]),
        *([user(5)], [user([5])], [user([{"type": "input_audio", "input_audio": {}}])]),
        [user("a"), {"role": "assistant", "tool_calls": [{"function": 5}]}, user("b")],
    ],
}


def test_what_cannot_be_honoured_gets_a_400_that_names_it(play):
    @play
    def episode(talk):
        for name, values in REFUSED.items():
            for value in values:
                error = error_of(talk, HELLO | {"tools": TOOLS, "logprobs": True, name: value})
                assert name in error.message and error.param in (name, "messages"), (value, error)
        for body in (b"", b"{", b"[]", b"null", b"\xff\xfe\xfd", b"[" * 100_000):
            error_of(talk, body)
        error_of(talk, HELLO | {"messages": [user("half a pair: \ud83d")]})
        assert error_of(talk, HELLO | {"model": "other"}, 404).code == "model_not_found"
        error_of(talk, HELLO, 404, route="/responses")
        error_of(talk, None, 405)
        error_of(talk, HELLO | {"user": "x" * 2**24}, 413)

    assert len(episode.calls) == 1


def test_odd_but_valid_requests_are_served(play):
    @play
    def episode(talk):
        talk.ask("\x00\ue000\U0010ffff", seed=-(2**63))
        talk.ask("Hello.", max_tokens=10**30, frequency_penalty=0, response_format={"type": "text"})
        talk.choices([{"role": "developer", "content": "Be brief."}, user("Hi.") | {"name": "me"}])

    json.dumps(episode.calls, ensure_ascii=False).encode()


def test_limits_of_tokens(play):
    @play
    def episode(talk):
        for asked, limit in (
            ({"max_tokens": 2}, 2),
            ({"max_tokens": None, "max_completion_tokens": 3}, 3),
            ({"max_tokens": 100}, TURN_TOKENS),
        ):
            calls = talk.choices(HELLO["messages"], n=24, **asked)
            assert max(len(x.written) for x in calls) == limit
            assert all((x.finish_reason == "length") == (x.written[-1] != tiny.EOS) for x in calls)

        def assert_too_long(ask, *args):
            with pytest.raises(Refused) as caught:
                ask(*args)
            status, error = caught.value.args
            assert (status, error["code"]) == (400, "context_length_exceeded")

        root = talk.ask("Begin.")
        spent = len(talk.go_on(root, "x").prompt) - len(root.prompt)
        last = talk.go_on(root, "x" * (NEW_TOKENS - spent))
        assert len(last.written) == 1 and len(last.ids) == len(root.prompt) + NEW_TOKENS
        assert_too_long(talk.go_on, last)
        frame = len(root.prompt) - len("Begin.")
        assert len(talk.ask("x" * (MAX_LENGTH + NEW_TOKENS - frame - 1)).written) == 1
        assert_too_long(talk.ask, "x" * (MAX_LENGTH + NEW_TOKENS - frame))
        assert_too_long(talk.ask, "x" * 2**23)
        talk.ask("A summary.")

    assert episode.calls[-1]["messages"] == [user("A summary.")]


@pytest.mark.parametrize("sends_again", [True, False])
def test_a_request_that_its_client_gave_up(play, monkeypatch, sends_again):
    abandon, step, may_sample = AgentSession.abandon, PagedSampler.step, threading.Event()
    abandoned = queue.SimpleQueue()

    def noted(session, incoming):
        abandon(session, incoming)
        abandoned.put(incoming)

    monkeypatch.setattr(AgentSession, "abandon", noted)
    monkeypatch.setattr(PagedSampler, "step", lambda x: may_sample.wait(60) and step(x))

    @play
    def episode(talk):
        may_sample.set()
        talk.ask("First.")
        may_sample.clear()
        client = openai.OpenAI(base_url=talk.base_url, api_key=talk.key, max_retries=0)
        with pytest.raises(openai.APITimeoutError):
            client.chat.completions.create(**HELLO, timeout=0.3)
        incoming = abandoned.get(timeout=60)
        may_sample.set()
        incoming.reply.result(60)
        if sends_again:
            client.chat.completions.create(**HELLO)

    assert [x["messages"] for x in episode.calls] == [[user("First.")], HELLO["messages"]]
    assert episode.messages[0] == user("Hello." if sends_again else "First.")


def test_the_model_sees_the_text_that_was_sent(play, tokenizer):
    @play
    def episode(talk):
        parts = [{"type": "text", "text": x} for x in ("See task-rlhf-demo.", talk.key)]
        tool = TOOLS[0] | {"function": TOOLS[0]["function"] | {"description": "X<eos>"}}
        (call,) = talk.choices([user(parts)], tools=[tool], verbosity=None, functions=None)
        assert "See task-rlhf-demo.\n***" in tokenizer.decode(call.prompt)
        assert "X<eos>" in tokenizer.decode(call.prompt).replace("\\u003c", "<")
        assert tokenizer.eos_token_id not in call.prompt

    assert len(episode.calls) == 1


def test_a_wrong_missing_or_expired_key_gets_401(play):
    earlier = []
    play(earlier.append)

    @play
    def episode(talk):
        assert talk.key != earlier[0].key and len(talk.key) >= 32
        for key in (None, "", "wrong", talk.key[:-1], talk.key + "x", "é", earlier[0].key):
            assert error_of(talk, HELLO, 401, key=key).code == "invalid_api_key"
            error_of(talk, None, 401, key=key, route="/models")
        port = urlsplit(talk.base_url).port
        addresses = {x.laddr for x in psutil.Process().net_connections() if x.status == "LISTEN"}
        assert [x.ip for x in addresses if x.port == port] == ["127.0.0.1"]

    assert len(episode.calls) == 1
