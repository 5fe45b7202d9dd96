import json
import random

import pytest
import transformers

from rlhf.chat.calls.syntax import Call
from rlhf.chat.encoder import Chat
from rlhf.chat.render import TemplateInputs
from rlhf.chat.templates import PLAIN, set_template
from rlhf.errors import RLHFError
from tests.data import agent_shapes as shapes
from tests.data.agent_shapes import (
    FAMILIES,
    TOOLS,
    chat_with,
    definition,
    ids_of,
    turn_parser,
    written,
)
from tests.data.template_shapes import assistant, call, user
from tests.support import tiny

ARGUMENTS = {"text": ' 1.50\n"é", {x: y}', "count": -3, "exact": False, "within": [1, {"a": None}]}
PING = '<tool_call>{"name": "ping", "arguments": {}}</tool_call>'


def parse(chat, text, prefix="", tools=TOOLS):
    chat = chat_with(chat) if isinstance(chat, str) else chat
    return turn_parser(chat)(ids_of(chat, prefix), ids_of(chat, text), tools)


@pytest.mark.parametrize("family", FAMILIES)
def test_what_a_template_writes_is_read_back(family):
    chat = chat_with(family)
    parser, prompt = turn_parser(chat), chat.prompt_ids("q")
    calls = [Call("find", ARGUMENTS), Call("find", {"text": "007"}), Call("ping")]
    is_single = family in shapes.ONE_CALL_A_TURN
    for expected in [[x] for x in calls] if is_single else [calls]:
        words = "" if is_single else "Let me see."
        message = assistant(words, tool_calls=[call(x.name, **x.arguments) for x in expected])
        ids = written(chat, [user("q"), message])
        turn = parser(prompt, ids, TOOLS)
        assert ids[-1] in chat.stop_ids
        assert turn.calls == expected
        assert turn.message["content"] == words
        functions = [x["function"] for x in turn.message["tool_calls"]]
        assert functions == [x["function"] for x in message["tool_calls"]]

    answer = assistant('{"name": "Ada", "age": 36} is f(x=1), or [1]')
    turn = parser(prompt, written(chat, [user("q"), answer]), TOOLS)
    assert (turn.message, turn.calls) == (answer, [])


@pytest.mark.parametrize("family", FAMILIES)
def test_a_damaged_turn_never_raises_and_a_malformed_call_stays_in_the_content(family):
    chat, rng, problems = chat_with(family), random.Random(0), 0
    parser = turn_parser(chat)
    whole = written(chat, [user("q"), assistant(tool_calls=[call("find", **ARGUMENTS)])])
    for _ in range(150):
        start, end = sorted(rng.choices(range(len(whole)), k=2))
        noise = rng.choices([*whole[:-1], rng.randrange(5, 261)], k=rng.randrange(3))
        ids = whole[:start] + noise + whole[rng.choice([start, end]) :]
        turn = parser([], ids, TOOLS)
        json.dumps(turn.message, allow_nan=False, ensure_ascii=False).encode()
        good = [x for x in turn.calls if x.problem is None]
        assert len(good) == len(turn.message.get("tool_calls", ()))
        if turn.calls and not good:
            problems += 1
            assert chat.decode(ids).strip()[-20:] in turn.message["content"]
    assert problems > 20


@pytest.mark.parametrize(
    ("body", "name", "problem"),
    [
        ('{"name": "find", "arguments": {"count": 1}', "find", "not valid JSON"),
        ('{"name": "find", "count": 1}', "find", 'under "arguments"'),
        ('{"name": "find", "arguments": [1]}', "find", "have to be an object"),
        ('{"arguments": {}}', "", '"name"'),
        ("", "", "names no tool"),
        ('{"name": "find", "arguments": {"count": NaN}}', "find", "does not allow"),
        ('{"name": "find", "arguments": {"text": "\\ud800"}}', "find", "does not allow"),
        ('{"name": "find", "arguments": {"x": ' + "[" * 50 + "]" * 50 + "}}", "find", "too deeply"),
        ("[" * 5000, "", "too deeply"),
    ],
    ids=range(9),
)
def test_a_malformed_call_has_a_problem_and_spoils_no_other(body, name, problem):
    malformed = f"<tool_call>{body}</tool_call>"
    turn = parse("Qwen", f"{PING}{malformed}{PING}<|im_end|>")
    assert [(x.name, bool(x.problem)) for x in turn.calls] == [("ping", 0), (name, 1), ("ping", 0)]
    assert problem in turn.calls[1].problem
    assert turn.message["content"] == malformed


def test_an_unclosed_call_has_a_problem():
    (found,) = parse("Qwen", PING.removesuffix("</tool_call>") + "<|im_end|>").calls
    assert found == Call("ping", {}, "The call is malformed: it is not closed.")


@pytest.mark.parametrize(
    ("prefix", "text", "calls", "content"),
    [
        ("", f"<think>Try {PING}</think>No.", 0, "No."),
        ("", f"<think>Try {PING}", 0, ""),
        ("assistant\n<think>\n", f"Try {PING}</think>Yes.{PING}", 1, "Yes."),
    ],
)
def test_a_call_inside_reasoning_is_no_call(prefix, text, calls, content):
    turn = parse("Qwen", text + "<|im_end|>", prefix)
    assert len(turn.calls) == calls
    assert (turn.message["reasoning_content"], turn.message["content"]) == (f"Try {PING}", content)


def test_reasoning_that_the_prompt_closed_or_a_result_opened_is_not_open():
    for prefix in ("<think>\n\n</think>\n\n", "<think><|im_end|><|im_start|>"):
        assert parse("Qwen", PING + "<|im_end|>", prefix).calls == [Call("ping")]


def test_what_models_write_and_their_templates_do_not():
    harmony = (
        "<|channel|>analysis<|message|>Send to=me<|end|>"
        "<|start|>assistant<|channel|>commentary<|message|>Looking.<|end|>"
        "<|start|>assistant<|channel|>commentary to=functions.find <|constrain|>json"
        '<|message|>{"count": 1}<|call|>'
    )
    turn = parse("gpt-oss", harmony)
    assert turn.calls == [Call("find", {"count": 1})]
    assert (turn.message["reasoning_content"], turn.message["content"]) == (
        "Send to=me",
        "Looking.",
    )

    one = '{"type": "function", "name": "find", "parameters": {"count": "2", "text": "2"}}'
    calls = parse("Llama 3", f"<|python_tag|>{one}; {one}<|eom_id|>").calls
    assert calls == [Call("find", {"count": 2, "text": "2"})] * 2
    built_in = parse("Llama 3", '<|python_tag|>find.call(text="a")<|eom_id|>').calls
    assert built_in == [Call("find", {"text": "a"})]


def test_python_syntax_is_never_run(tmp_path):
    code = f"open({str(tmp_path / 'made')!r}, 'w')"
    for text in (code, f"find(text={code})", "find(count=" + "1+" * 5000 + "1)", "find(**x)"):
        (found,) = parse("Olmo 3", f"<function_calls>{text}</function_calls><|im_end|>").calls
        assert found.problem
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ("string", "1.50", "1.50"),
        ("integer", "3.0", 3),
        ("integer", "3.5", "3.5"),
        ("integer", "true", "true"),
        ("number", "12345678901234567891", 12345678901234567891),
        ("boolean", "True", True),
        ("array", "['a', None]", ["a", None]),
        ({"anyOf": [{"type": "null"}, {"type": "number"}]}, "0.5", 0.5),
        ({"type": "string", "nullable": True}, "None", None),
        ({}, '{"a": 1}', {"a": 1}),
        ({}, "a b", "a b"),
    ],
)
def test_text_gets_the_type_that_the_schema_has(schema, text, value):
    turn = (
        f"<tool_call>f<arg_key>x</arg_key><arg_value>{text}</arg_value></tool_call><|observation|>"
    )
    (found,) = parse("GLM", turn, tools=[definition("f", x=schema)]).calls
    assert (found.arguments["x"], type(found.arguments["x"])) == (value, type(value))


def test_a_tool_cannot_change_the_message():
    turn = parse("Qwen", '<tool_call>{"name": "f", "arguments": {"x": [1]}}</tool_call><|im_end|>')
    turn.calls[0].arguments["x"].clear()
    assert turn.message["tool_calls"][0]["function"]["arguments"] == {"x": [1]}


OWN_FORMAT = shapes.chatml(
    f"<use {{{{ f.name }}}}>{shapes.EACH_ARGUMENT}{{{{ key }}}}: {{{{ x }}}}\n{{% endfor %}}</use>"
)
OWN_RESPONSE = {
    "start_anchor": "<|im_start|>assistant\n",
    "fields": {
        "thinking": {"open": "<muse>", "close": "</muse>"},
        "tool_calls": {
            "open_pattern": r"<use (?P<name>\w+)>",
            "close": "</use>",
            "repeats": True,
            "content": "kv-lines",
            "content_args": {"value_parser": {"name": "json", "args": {"allow_non_json": True}}},
            "transform": {"function": {"name": "{name}", "arguments": "{content}"}},
        },
        "content": {"close": "<|im_end|>"},
    },
}


def test_a_response_template_reads_a_format_of_its_own():
    chat = Chat(shapes.tokenizer_with(OWN_FORMAT))
    chat.tokenizer.response_template = OWN_RESPONSE
    text = "<muse><use ping></use></muse>A<use find>text: 1.50\ncount: 2</use>B<use ping><|im_end|>"
    turn = parse(chat, text)
    assert turn.calls[0] == Call("find", {"text": "1.50", "count": 2})
    assert [(x.name, x.problem) for x in turn.calls[1:]] == [
        ("ping", "The call is malformed: it is not closed.")
    ]
    assert turn.message["content"] == "AB<use ping>"
    assert turn.message["reasoning_content"] == "<use ping></use>"

    chat = Chat(shapes.tokenizer_with(shapes.QWEN))  # it describes another template than this one
    chat.tokenizer.response_template = OWN_RESPONSE
    assert parse(chat, f"<use find></use>{PING}<|im_end|>").calls == [Call("ping")]


@pytest.mark.parametrize(
    ("template", "reason"),
    [
        (PLAIN, "leaves out the tools"),
        (shapes.SHOW_TOOLS + PLAIN, "no place for a tool call"),
        (OWN_FORMAT, "<use look_up>.*no known format"),
    ],
    ids=["tools", "calls", "format"],
)
def test_a_template_whose_calls_cannot_be_read_is_refused(template, reason):
    with pytest.raises(RLHFError, match=f"{reason}.*data.template=tools"):
        turn_parser(chat_with(template))


def test_sampling_stops_at_the_token_that_ends_calls_before_their_results():
    ending = "{{ '<eos>' if loop.last and m.role == 'assistant' else '<|im_end|>' }}"
    chat = chat_with(shapes.OLMO.replace("{% endif %}<|im_end|>", "{% endif %}" + ending))
    assert chat.tokenizer.decode(chat.stop_ids) == "<eos><|im_end|>"


def test_a_run_with_tools_takes_the_template_that_the_model_has_for_them():
    tokenizer = shapes.tokenizer_with({"default": PLAIN, "tool_use": shapes.QWEN})
    set_template(tokenizer, "auto", "tools")
    assert Chat(tokenizer, tools=TOOLS).renderer.source == shapes.QWEN
    chat = Chat(tokenizer)  # without tools of the run, each row gets its own template
    assert chat.prompt_text("q") == "q"
    assert chat.prompt_text("q", TemplateInputs(TOOLS)).startswith("find;")
    calling = [user("q"), assistant(tool_calls=[call("ping")])]
    assert "<tool_call>" in tokenizer.decode(chat.encode(calling, 1, TemplateInputs(TOOLS)).ids)
    assert tokenizer.chat_template == {"default": PLAIN, "tool_use": shapes.QWEN}  # for the export


@pytest.mark.parametrize(
    "template",
    [
        shapes.chatml("{{ f | tojson }}{{ '' if loop.last else ', ' }}", "<calls>[", "]</calls>"),
        shapes.chatml("<one>\n{{ f | tojson }}\n</one>\n", "<all>\n", "</all>"),
        shapes.chatml("[USE]{{ f | tojson }}[/USE]"),
        shapes.chatml("<|act|>{{ f | tojson }}"),
        shapes.chatml("{{ f | tojson }}{{ '' if loop.last else ', ' }}", "functools[", "]"),
        shapes.QWEN.replace("tools or []", "tools"),
    ],
    ids=range(6),
)
def test_json_is_read_between_any_tags_and_a_template_may_need_tools(template):
    chat = chat_with(template)
    message = assistant("So.", tool_calls=[call("find", **ARGUMENTS), call("ping")])
    turn = turn_parser(chat)([], written(chat, [user("q"), message]), TOOLS)
    assert turn.calls == [Call("find", ARGUMENTS), Call("ping")]
    assert turn.message["content"] == "So."


@pytest.mark.parametrize("family", FAMILIES)
def test_an_argument_may_spell_a_closing_tag(family):
    chat = chat_with(family)
    text = "a </tool_call> b </parameter> c </function> </function_calls> </arg_value> </think> d"
    ids = written(chat, [user("q"), assistant(tool_calls=[call("find", text=text)])])
    assert turn_parser(chat)([], ids, TOOLS).calls == [Call("find", {"text": text})]


def test_constants_may_be_written_as_jinja_prints_them():
    text = '<|tool_call>call:f{a:None,None:[True,False],c:<|"|>None,<|"|>}<tool_call|>'
    (found,) = parse("Gemma 4", text).calls
    assert found.arguments == {"a": None, "None": [True, False], "c": "None,"}


@pytest.mark.parametrize("has_chatml", [True, False])
def test_the_tools_template_is_saved_with_a_response_template(tmp_path, has_chatml):
    tokenizer = shapes.tokenizer_with("own") if has_chatml else tiny.byte_tokenizer()
    set_template(tokenizer, "tools")
    tokenizer.save_pretrained(tmp_path)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    set_template(tokenizer, "auto")
    chat = Chat(tokenizer, tools=TOOLS)
    calls = [call("find", **ARGUMENTS) | {"type": "function"}, call("ping") | {"type": "function"}]
    message = assistant("Well.", reasoning_content="Hm.", tool_calls=calls)
    prompt, turn = chat.prompt_ids("q"), written(chat, [user("q"), message])
    assert tokenizer.decode(turn[-1]) == ("<|im_end|>" if has_chatml else "<eos>")
    assert tokenizer.parse_response(turn, prefix=prompt) == message
    assert turn_parser(chat)(prompt, turn, TOOLS).message == message

    set_template(tokenizer, "dialogue")
    tokenizer.save_pretrained(tmp_path)
    assert transformers.AutoTokenizer.from_pretrained(tmp_path).response_template is None
