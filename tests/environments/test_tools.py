import asyncio
import enum
import json
import sys
from dataclasses import dataclass
from functools import partial
from typing import Literal

import pydantic
import pytest
from transformers.utils import get_json_schema

from rlhf.chat.calls.syntax import Call
from rlhf.config.rewards import RewardTermConfig
from rlhf.config.rl import EnvConfig
from rlhf.environments.interface import Action, Reply
from rlhf.environments.spec import EnvironmentSpec
from rlhf.errors import RLHFError
from rlhf.rewards.terms import find_terms
from tests.environments.episodes import call, say, start


def multiply(a: int, b: int = 2) -> int:
    """Multiply two numbers.

    Args:
        a: The first.
        b: The second, which goes on
            in a second line.

    Returns:
        The product.
    """
    return a * b


class Unit(enum.Enum):
    METRE = "m"


def show(x: float = 0, unit: Unit = Unit.METRE, side: Literal["l", "r"] = "l", text: str = ""):
    """Show the arguments."""
    return repr((x, unit, side, text))


class Notebook:
    def __init__(self):
        self.lines = []

    def write(self, lines: list) -> int:
        """Add lines."""
        self.lines += lines
        lines.clear()
        return len(self.lines)

    def __call__(self, index: "int", /):
        """Read a line."""
        return self.lines[index]


def test_a_documented_function_gets_the_schema_of_transformers(make_spec):
    spec = make_spec([multiply])
    assert spec.definitions == [get_json_schema(multiply)]
    assert spec.has_tools and not spec.has_environment and not spec.gives_rewards


def test_arguments_need_no_description(make_spec):
    def power(base: int, exponent: int) -> int:
        """Raise to a power.

        Args:
            exponent: How often.

        Returns:
            The power.
        """

    (definition,) = make_spec([power]).definitions
    assert definition["function"] == {
        "name": "power",
        "description": "Raise to a power.",
        "parameters": {
            "type": "object",
            "properties": {
                "base": {"type": "integer", "description": ""},
                "exponent": {"type": "integer", "description": "How often."},
            },
            "required": ["base", "exponent"],
        },
        "return": {"type": "integer", "description": "The power."},
    }


def test_calls_of_a_turn_run_in_order_and_a_turn_without_any_ends(make_spec, threads):
    notebook = Notebook()

    async def later(line: str):
        """Add a line, in a while."""
        await asyncio.sleep(0.01)
        return notebook.write([line])

    session, opening = start(make_spec([later, notebook.write, notebook], threads=threads))
    calls = [Call("later", {"line": "a"}), Call("write", {"lines": ["b"]})]
    reply = session.step(Action("", [*calls, Call("Notebook", {"index": 0})])).result()
    results = {"later": "1", "write": "2", "Notebook": "a"}
    assert reply == Reply([{"role": "tool", "name": k, "content": x} for k, x in results.items()])
    assert calls[1].arguments == {"lines": ["b"]}  # the tool emptied only its copy
    assert opening.prompt == "Hi." and session.environment is None
    assert say(session, "Done.") == Reply(done=True) and session.final_reward().result() is None


def test_the_model_neither_sees_nor_changes_what_a_partial_fixes(make_spec):
    spec = make_spec([partial(multiply, b=10)])
    assert list(spec.definitions[0]["function"]["parameters"]["properties"]) == ["a"]
    session, _ = start(spec)
    assert call(session, "multiply", a=3) == ("30", 0)
    assert "no argument 'b'" in call(session, "multiply", a=3, b=1)[0]


def test_arguments_get_their_hinted_types(make_spec):
    session, _ = start(make_spec([multiply, show]))
    assert call(session, "multiply", a="3", b=4.0) == ("12", 0)
    shown, _ = call(session, "show", x=10**20 + 1, unit="m", side="r", text=12)
    assert shown == repr((10**20 + 1, Unit.METRE, "r", "12"))


@dataclass
class Point:
    x: int
    title: str = ""


class Path(pydantic.BaseModel):
    points: list[Point]


def test_an_argument_may_have_fields_and_a_list_result_is_kept(make_spec):
    def walk(start: Point | None, path: Path) -> list:
        """Walk."""
        return [point.x for point in (start, *path.points)]

    spec = make_spec([walk])
    path = spec.definitions[0]["function"]["parameters"]["properties"]["path"]
    point = path["properties"]["points"]["items"]
    assert (list(point["properties"]), point["required"]) == (["x", "title"], ["x"])
    session, _ = start(spec)
    walking = Call("walk", {"start": {"x": "1"}, "path": {"points": [{"x": 2}]}})
    (message,) = session.step(Action("", [walking])).result().messages
    assert (message["content"], message["list_result"]) == ("[1, 2]", [1, 2])
    assert "Field required (x)" in call(session, "walk", start={}, path={"points": []})[0]


def fail(how: str):
    """Fail."""
    if how == "exit":
        sys.exit(3)
    if how == "cancel":
        raise asyncio.CancelledError("gone")
    return 10**5000 if how == "huge" else 1 / 0


async def fail_later(how: str):
    """Fail in a task of its own."""

    async def child():
        return fail(how)

    return await child()


def nested(depth):
    value = []
    for _ in range(depth):
        value = [value]
    return value


def test_what_is_wrong_with_a_call_becomes_its_result(make_spec, threads):
    cases = [
        (Call("", problem="That is no JSON."), "That is no JSON."),
        (Call("multiplie"), "no tool 'multiplie'. The tools: multiply, show, fail, fail_later"),
        (Call("multiply"), "needs the argument 'a'"),
        (Call("multiply", {"a": 1, "c": 2}), "no argument 'c'. Its arguments: a, b"),
        (Call("multiply", {"a": "__import__('os')"}), "'a' of multiply is wrong"),
        (Call("multiply", {"a": 1.5}), "'a' of multiply is wrong"),
        (Call("multiply", {"a": nested(900)}), "nested too deeply"),
        (Call("show", {"side": "up"}), "'side' of show is wrong"),
        (Call("show", {"x": 10**400}), "'x' of show is wrong"),
        (Call("fail", {"how": "huge"}), "can't be written as text"),
    ]
    for name in ("fail", "fail_later"):
        errors = {"zero": "ZeroDivisionError: div", "exit": "SystemExit: 3", "cancel": "Cancelled"}
        cases += [(Call(name, {"how": how}), text) for how, text in errors.items()]
    session, _ = start(make_spec([multiply, show, fail, fail_later], threads=threads))
    reply = session.step(Action("", [*(x for x, _ in cases), Call("multiply", {"a": 4})])).result()
    assert reply.errors == len(cases) and not reply.done and reply.messages[-1]["content"] == "8"
    for (_, expected), message in zip(cases, reply.messages, strict=False):
        assert expected in json.loads(message["content"])["error"]


def test_a_tools_first_error_is_logged_with_its_traceback(make_spec, notes):
    session, _ = start(make_spec([fail]))
    for _ in range(2):
        call(session, "fail", how="zero")
    (note,) = notes
    assert "1 / 0" in note and "running.py" not in note


def test_a_result_can_always_be_tokenized(make_spec):
    def echo(text: list):
        """Echo."""
        return text[0]

    assert call(start(make_spec([echo]))[0], "echo", text=["a\ud800"]) == ("a?", 0)


def no_hint(a):
    """Has no hint."""


def no_docstring(a: int): ...


def odd_hint(a: Notebook):
    """Takes what no model can write."""


def yields(a: int):
    """Yields."""
    yield a


@pytest.mark.parametrize(
    ("tools", "message"),
    [
        ([no_hint], "no_hint .* its parameter 'a' has no type hint"),
        ([Notebook.write], "write .* its parameter 'self' has no type hint"),
        ([no_docstring], "no_docstring needs a docstring"),
        ([odd_hint], "odd_hint .*Notebook"),
        ([yields], "must return its result"),
        ([multiply, partial(multiply, b=3)], "Two tools are named multiply"),
        ([Notebook], "is an environment"),
        ([{"type": "function"}], "must be a function"),
        (multiply, "must be a list"),
    ],
)
def test_an_unusable_tool_is_refused_at_the_start(make_spec, tools, message):
    with pytest.raises(RLHFError, match=message):
        make_spec(tools)


def test_the_config_names_tools_and_a_factory(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (file := tmp_path / "game.py").write_text(
        "from __future__ import annotations\n"
        "def double(x: int) -> int:\n    'Double.'\n    return 2 * x\n"
        "class Game:\n    def step(self, text): return '', 0.5, True\n"
    )
    spec = EnvironmentSpec(EnvConfig(tools=[f"{file}:double"], factory=f"{file}:Game"))
    session, _ = start(spec)
    assert call(session, "double", x="4") == ("8", 0) and say(session, "8").reward == 0.5
    spec.close()


def test_tools_a_factory_and_a_reward_share_their_file_within_a_run(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    file = tmp_path / "shelf.py"
    config = EnvConfig(tools=[f"{file}:put", f"{file}:get"], factory=f"{file}:Game")
    for first in ("1", "1", "22"):  # the same file again, and then an edited one
        file.write_text(
            f"held = [{first}]\n"
            "def put(x: int) -> None:\n    'Put.'\n    held.append(x)\n"
            "def get() -> str:\n    'Get.'\n    return str(held)\n"
            "class Game:\n    def step(self, text): return '', len(held), True\n"
        )
        files = {}
        spec = EnvironmentSpec(config, files=files)
        session, _ = start(spec)
        call(session, "put", x=4)
        (term,) = find_terms("reward", [RewardTermConfig(fn=f"{file}:get")], None, None, files)
        assert term.reward() == f"[{first}, 4]"
        assert call(session, "get") == (f"[{first}, 4]", 0) and say(session, "").reward == 2
        spec.close()
