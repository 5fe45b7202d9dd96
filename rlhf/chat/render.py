"""Run a chat template, giving it messages in the form that it understands.

Templates disagree about that form: content as text or as typed parts, a call's arguments as a
mapping or as JSON text, and so on. Given the wrong one, most print nothing and raise no error. So
the form is found once, by rendering small test conversations and seeing what comes through.
"""

import inspect
import itertools
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import cached_property
from typing import Any

import jinja2

from rlhf.batch import Messages
from rlhf.chat.images import ImageTexts
from rlhf.chat.messages import CALL_TEXT, REASONING_KEYS, Message, reasoning_keys
from rlhf.chat.tool_calls import (
    Tools,
    function_of,
    name_of,
    read_tools,
    with_function,
    without_undeclared_nulls,
)
from rlhf.errors import BadRow, RLHFError, first_line
from rlhf.images.marks import MARK, files_in, has_marks, interleaved, parts_of
from rlhf.values import canonical, describe_value

# Texts for test conversations. They are digits, which no filter of a template changes.
QUESTION, ANSWER, NAME, VALUE, OTHER = (f"58203719460{digit}" for digit in range(5))


def example_call(is_nested: bool = True) -> dict[str, Any]:
    """A call of the function NAME with the argument VALUE, for a test conversation."""
    function = {"name": NAME, "arguments": {"key": VALUE}}
    return {"function": function} if is_nested else function


def example_message(role: str, content: str = "", **more: Any) -> Message:
    """A message for a test conversation."""
    return {"role": role, "content": content, **more}


ASKING = example_message("user", QUESTION)
ANSWERING = example_message("assistant", ANSWER)
CALLING = example_message("assistant", tool_calls=[example_call()])
RESULT = example_message("tool", OTHER)


@dataclass(frozen=True)
class TemplateInputs:
    """What a row gives its chat template besides the messages.

    Attributes:
        tools: The definitions of the tools that the assistant may call.
        args: Keyword arguments of the template, such as `enable_thinking`.
    """

    tools: Tools = None
    args: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def of_row(cls, fields: Mapping[str, Any]) -> "TemplateInputs":
        """From a row's columns `tools` and `chat_template_kwargs`. Either may be JSON text."""
        columns = {canonical(name): value for name, value in fields.items()}
        args = columns.get("chat_template_kwargs")
        try:
            args = json.loads(args.strip() or "{}") if isinstance(args, str) else args
        except (ValueError, RecursionError):
            raise BadRow("field 'chat_template_kwargs' is not valid JSON") from None
        if args is not None and not isinstance(args, dict):
            found = describe_value(args)
            raise BadRow(f"field 'chat_template_kwargs' must be an object, not {found}")
        given = {name: value for name, value in (args or {}).items() if value is not None}
        return cls(read_tools(columns.get("tools")), given)


NO_INPUTS = TemplateInputs()


@dataclass(frozen=True)
class _MessageFormat:
    """The form in which a template wants its input. The defaults leave a row as it is."""

    roles_with_parts: frozenset[str] = frozenset()  # whose content must be typed parts
    calls_nested: bool | None = None  # under "function", or flat. None if both work.
    tools_nested: bool | None = None
    arguments_as_json: bool = False
    calls_need_ids: bool = False  # and a type
    shows_calls: bool = True
    needs_tools: bool = False  # it loops over them, so it gets an empty list in place of None

    def messages(self, messages: Messages) -> Messages:
        converted = [self._message(message) for message in messages]
        return _with_call_ids(converted) if self.calls_need_ids else converted

    def tools(self, tools: Tools) -> Tools:
        if not tools and not self.needs_tools:
            return None
        return [_reshaped(tool, self.tools_nested) for tool in tools or ()]

    def _message(self, message: Message) -> Message:
        message = dict(message)
        if keys := reasoning_keys(message):
            message |= dict.fromkeys(REASONING_KEYS, message[keys[0]])
        if "tool_calls" in message:
            message["tool_calls"] = [self._call(call) for call in message["tool_calls"]]
        if message["role"] in self.roles_with_parts and isinstance(message["content"], str):
            message["content"] = [{"type": "text", "text": message["content"]}]
        return message

    def _call(self, call: Any) -> Any:
        call = _reshaped(call, self.calls_nested)
        if not self.arguments_as_json or name_of(call) is None:
            return call
        function = function_of(call)
        arguments = function.get("arguments", {})
        if not isinstance(arguments, str):
            arguments = json.dumps(arguments, ensure_ascii=False, default=str)
        return with_function(call, function | {"arguments": arguments})


class Renderer:
    """A tokenizer's chat template, with the arguments and the date that hold for a whole run.

    Attributes:
        source: The template's Jinja. If it reads the clock, the date is fixed in it.
        args: The keyword arguments that every conversation gets, unless its row has others.
    """

    def __init__(
        self,
        tokenizer: Any,
        args: Mapping[str, Any],
        today: datetime,
        images: ImageTexts,
        for_tools: bool = False,
        prefix: str = "",
    ) -> None:
        """`for_tools` chooses the template named tool_use, if the tokenizer has one.

        `prefix` is Jinja for a BOS token. It goes before a template that doesn't start with one.
        """
        self._tokenizer, self.args, self._images = tokenizer, args, images
        try:
            template = tokenizer.get_chat_template(tools=[] if for_tools else None)
        except ValueError:
            raise RLHFError("The tokenizer has no default chat template.") from None
        self.source = _with_fixed_clock(template, today)
        self._words = set(re.findall(r"\w+", template))
        # These steer transformers instead of reaching the template.
        options = inspect.signature(tokenizer.apply_chat_template).parameters
        self._reserved = {*options, "messages"} - {"documents"}
        named = tokenizer.chat_template
        sources = " ".join(named.values()) if isinstance(named, dict) else template
        for name in args:
            if name in self._reserved or name not in re.findall(r"\w+", sources):
                raise RLHFError(f"data.template_args: the chat template has no argument {name!r}.")
        if prefix and not self.probe([ASKING]).startswith(tokenizer.bos_token):
            self.source = prefix + self.source

    def reads(self, name: str) -> bool:
        """Whether the template mentions the variable `name`."""
        return name in self._words

    def render(
        self,
        messages: Messages,
        inputs: TemplateInputs = NO_INPUTS,
        add_generation_prompt: bool = False,
        form: _MessageFormat | None = None,
    ) -> str:
        """The conversation as text. Raises BadRow if the template raises an error.

        `messages` are as `to_messages` gives them. `form` is by default the template's own.
        """
        if any(has_marks(x["content"]) for x in messages):
            return self._render_images(messages, inputs, add_generation_prompt)
        return self._render(messages, inputs, add_generation_prompt, form or self._format)

    def _render_images(self, messages: Messages, inputs: TemplateInputs, is_prompt: bool) -> str:
        """The template gets parts, and each mark takes the place of what it prints for one.

        Where it has no place for an image, the mark passes through it as text.
        """
        marks, converted = [], []
        for message in messages:
            own = MARK.findall(content := message["content"])
            if own and message["role"] in self._roles_with_images:
                marks += own
                content = parts_of(content, lambda _: {"type": "image"})
            converted.append(message | {"content": content})
        text = self._render(converted, inputs, is_prompt, self._format)
        pieces = text.split(self._images.in_template)
        if len(pieces) > len(marks) + 1:
            raise BadRow(f"its text spells {self._images.in_template}, beside its images")
        if len(pieces) + len(files_in(text)) <= len(files_in(messages)):
            raise BadRow("the chat template leaves out an image")
        return interleaved(pieces, marks)

    @cached_property
    def _roles_with_images(self) -> set[str]:
        parts = [{"type": "text", "text": OTHER}, {"type": "image"}]
        system, user, tool = ({"role": x, "content": parts} for x in ("system", "user", "tool"))
        probes = {"system": [system, ASKING], "user": [user], "tool": [ASKING, CALLING, tool]}
        return {x for x in probes if _shows(self.probe(probes[x]), OTHER, self._images.in_template)}

    def _render(
        self,
        messages: Messages,
        inputs: TemplateInputs,
        add_generation_prompt: bool,
        form: _MessageFormat,
    ) -> str:
        if reserved := self._reserved & inputs.args.keys():
            raise BadRow(f"field 'chat_template_kwargs' cannot set {min(reserved)!r}")
        try:
            return self._tokenizer.apply_chat_template(
                form.messages(messages),
                tools=form.tools(inputs.tools),
                chat_template=self.source,
                tokenize=False,
                add_generation_prompt=add_generation_prompt,
                **{**self.args, **inputs.args},
            )
        except jinja2.TemplateSyntaxError as error:
            raise RLHFError(f"The chat template is not valid Jinja: {first_line(error)}") from None
        except (jinja2.TemplateError, TypeError, ValueError, LookupError, AttributeError) as error:
            raise BadRow(f"the chat template refuses it: {first_line(error)}") from None

    def probe(
        self, messages: Messages, form: _MessageFormat | None = None, tools: Tools = None
    ) -> str:
        """A test conversation as text, or "" if the template refuses it."""
        try:
            return self.render(messages, TemplateInputs(tools), form=form)
        except BadRow:
            return ""

    def prepare(self, messages: Messages, inputs: TemplateInputs) -> Messages:
        """The messages whose every piece has to come through `render`.

        A turn that the data wrote as the text of a call stays text if the template shows no calls.
        """
        if not self._format.shows_calls:
            messages = [_call_as_text(message) for message in messages]
        return without_undeclared_nulls(messages, inputs.tools) if inputs.tools else messages

    @cached_property
    def _format(self) -> _MessageFormat:
        form = self._with_call_format(self._content_format())
        for role in ("system", "tool"):
            form = self._change_if_needed(
                form, role, roles_with_parts=form.roles_with_parts | {role}
            )
        form = self._change_if_needed(form, "tool", calls_need_ids=True)
        with_ids = replace(form, calls_need_ids=True)
        if self._names_results(with_ids) and not self._names_results(form):
            form = with_ids
        schema = {"type": "object", "properties": {"key": {"type": "string", "description": "d"}}}
        tool = {"name": NAME, "description": "d", "parameters": schema | {"required": ["key"]}}
        flat, nested = (
            NAME in self.probe([ASKING], form, [_reshaped(tool, is_nested)])
            for is_nested in (False, True)
        )
        return replace(form, tools_nested=None if flat == nested else nested)

    def _content_format(self) -> _MessageFormat:
        with_parts = ((), ("user",), ("assistant",), ("user", "assistant"))
        for needs_tools, roles in itertools.product((False, True), with_parts):
            form = _MessageFormat(frozenset(roles), needs_tools=needs_tools)
            if _shows(self.probe([ASKING, ANSWERING], form), QUESTION, ANSWER):
                return form
        return _MessageFormat()

    def _with_call_format(self, base: _MessageFormat) -> _MessageFormat:
        def shows_call(form: _MessageFormat, is_nested: bool) -> bool:
            call = example_message("assistant", tool_calls=[example_call(is_nested)])
            return _shows(self.probe([ASKING, call], form), NAME, VALUE)

        for needs_ids, as_json in itertools.product((False, True), repeat=2):
            form = replace(base, calls_need_ids=needs_ids, arguments_as_json=as_json)
            flat, nested = shows_call(form, False), shows_call(form, True)
            if flat or nested:
                return replace(form, calls_nested=None if flat == nested else nested)
        return replace(base, shows_calls=False)

    def _change_if_needed(self, form: _MessageFormat, role: str, **change: Any) -> _MessageFormat:
        """Make the `change` if the template shows a message of this `role` only with it."""
        other = example_message(role, OTHER)
        messages = [other, ASKING] if role == "system" else [ASKING, CALLING, other]
        changed = replace(form, **change)
        if OTHER not in self.probe(messages, form) and _shows(self.probe(messages, changed), OTHER):
            return changed
        return form

    def _names_results(self, form: _MessageFormat) -> bool:
        """Whether the first of two results gets its own call's name. Gemma 4 goes by the ids."""
        calls = [{"function": {"name": OTHER, "arguments": {}}}, example_call()]
        results = [example_message("tool", ANSWER, name=name) for name in (OTHER, NAME)]
        messages = [ASKING, example_message("assistant", tool_calls=calls), *results]
        return OTHER in self.probe(messages, form).partition(VALUE)[2]


def _shows(text: str, *values: str) -> bool:
    """Whether `text` has all the values, and none as Python prints a mapping: {'key': 'value'}."""
    return all(value in text and f"': '{value}'" not in text for value in values)


def _reshaped(call: Any, is_nested: bool | None) -> Any:
    """A call or a tool definition, nested under "function" or flat. None leaves it as it is."""
    function = function_of(call)
    if is_nested is None or name_of(call) is None or is_nested == (function is not call):
        return call
    outer = {key: call[key] for key in ("id", "type") if key in call}
    if not is_nested:
        return outer | function
    inner = {key: value for key, value in call.items() if key not in outer}
    return {"type": "function", **outer, "function": inner}


def _with_call_ids(messages: Messages) -> Messages:
    """Give each call an id and a type, and each result its call's id and name, if missing."""
    numbers, unanswered = itertools.count(1), []
    for message in messages:
        if "tool_calls" in message:
            # Mistral's templates want exactly nine characters.
            message["tool_calls"] = [
                {"id": f"call{next(numbers):05d}", "type": "function"} | call
                for call in message["tool_calls"]
            ]
            unanswered = list(message["tool_calls"])
        elif message["role"] == "tool" and unanswered:
            call_id = message.setdefault("tool_call_id", unanswered[0]["id"])
            call = next((x for x in unanswered if x["id"] == call_id), unanswered[0])
            message.setdefault("name", name_of(call))
            unanswered.remove(call)
    return messages


def _call_as_text(message: Message) -> Message:
    if CALL_TEXT not in message:
        return message
    rest = {key: value for key, value in message.items() if key not in ("tool_calls", CALL_TEXT)}
    return rest | {"content": message[CALL_TEXT]}


def _with_fixed_clock(template: str, today: datetime) -> str:
    """The template, preceded by a macro that makes `strftime_now` describe `today`.

    transformers passes no functions to a template, so the macro replaces each directive, such as
    %d, by its value. It holds only the directives that the template uses, so the result (and the
    cache's key) changes no more often than the rendered text does.
    """
    if "strftime_now" not in template:
        return template
    directives = sorted(set(re.findall(r"(?<!\{)%[-_0^]?[A-Za-z]", template)))
    steps = "".join(f".replace('{x}', {json.dumps(today.strftime(x))})" for x in directives)
    return f"{{% macro strftime_now(format) %}}{{{{ format{steps} }}}}{{% endmacro %}}\n{template}"
