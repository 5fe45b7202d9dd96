"""The formats in which models write a turn: where its reasoning and its calls begin and end."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import Any, Literal

from transformers.utils.chat_parsing.content_parsers import process_field
from transformers.utils.chat_parsing.response_templates import load_response_template

from rlhf.chat.calls import syntax as call_syntax
from rlhf.chat.calls.syntax import Call
from rlhf.chat.messages import REASONING_KEYS
from rlhf.chat.render import ANSWER, ANSWERING, ASKING, OTHER, Renderer
from rlhf.values import as_items

Captures = Mapping[str, str]  # the named groups of a region's two patterns
Reader = Callable[[str, Captures], list[Call]]
Kind = Literal["content", "reasoning", "calls"]

_TAG = re.compile(r"(<[^<>\s]+>|\[[^\[\]\s]+\])")
_MOST_CLOSINGS = 16  # that are tried for one call, so that a turn is read in linear time


@dataclass(frozen=True, eq=False)
class Region:
    """A kind of stretch in a turn. Regions don't nest, and text outside them is content.

    Attributes:
        kind: What the stretch is in the message.
        opening: A compiled pattern, of `re` or of `regex`.
        closing: Another, which may match the turn's stop token. None if it runs to the turn's end.
        read: For calls: the reader of the text between the two.
        only_first: It can open only at the start of a turn.
    """

    kind: Kind
    opening: Any
    closing: Any
    read: Reader | None = None
    only_first: bool = False


@dataclass(frozen=True)
class Stretch:
    """A part of a turn's text.

    Attributes:
        region: Its kind, or None for text outside any.
        whole: Its text, with the opening and the closing.
        body: Without those.
        captures: What the patterns' named groups matched.
        is_closed: False if the turn ended before the closing came.
    """

    region: Region | None
    whole: str
    body: str
    captures: Captures
    is_closed: bool = True

    @property
    def kind(self) -> Kind:
        return self.region.kind if self.region else "content"


Format = Sequence[Region]


def _text(kind: Kind, opening: str, closing: str) -> Region:
    return Region(kind, re.compile(opening), re.compile(closing))


def _calls(
    opening: str, closing: str | None, read: Callable[[str], list[Call]], only_first: bool = False
) -> Region:
    ending = re.compile(closing) if closing else None
    return Region("calls", re.compile(opening), ending, lambda body, _: read(body), only_first)


# How an object starts that is a call, and not an answer in JSON.
_JSON_CALL = (
    r'(?:"type"\s*+:\s*+"function"|"function"\s*+:\s*+\{'
    r'|"name"\s*+:\s*+"[^"]{1,200}"\s*+,\s*+"(?:parameters|arguments)")'
)
_CHANNEL = r"<\|(?:start\|>assistant<\|)?channel\|>"  # a fixed start makes the search fast

_THOUGHT = r"(?:\w{1,9}:)?(?:think|thinking|thought|reasoning)"
REASONING_END = re.compile(rf"(?i:[<◁]\|?(?:/|end_|end_of_){_THOUGHT}\|?[>▷])|\[/THINK\]")
_REASONING_START = re.compile(rf"(?i:[<◁]\|?(?:start_|begin_of_)?{_THOUGHT}\|?[>▷])|\[THINK\]")

# Where a model's template writes a call that several of these read, the first one is used.
FORMATS: dict[str, Format] = {
    "Hermes": [_calls("<tool_call>", "</tool_call>", call_syntax.json_calls)],
    "Qwen3-Coder": [_calls("<tool_call>", "</tool_call>", call_syntax.xml_call)],
    "GLM": [_calls("<tool_call>", "</tool_call>", call_syntax.glm_call)],
    "Llama 3": [
        _calls(r"<\|python_tag\|>", None, call_syntax.llama_calls),
        _calls(rf"\s*+(?=\{{\s*+{_JSON_CALL})", None, call_syntax.json_calls, only_first=True),
    ],
    "Mistral": [
        _calls(r"\[TOOL_CALLS\]", r"(?=\[TOOL_CALLS\])|\Z", call_syntax.mistral_calls),
    ],
    "DeepSeek V3": [
        _calls(
            "<｜tool▁calls▁begin｜>(?:<｜tool▁call▁begin｜>)?|<｜tool▁call▁begin｜>",
            r"<｜tool▁call▁end｜>\s*+(?:<｜tool▁calls▁end｜>)?",
            call_syntax.deepseek_call,
        ),
    ],
    "DeepSeek V3.2": [
        _calls(r"<｜DSML｜ ?\w{0,9}calls>", r"</｜DSML｜ ?\w{0,9}calls>", call_syntax.dsml_calls),
    ],
    "gpt-oss": [
        _calls(
            r"(?:\A|<\|start\|>assistant|(?=<\|channel\|>))(?:<\|channel\|>\w{1,20})? to=",
            r"<\|call\|>",
            call_syntax.harmony_call,
        ),
    ],
    "Gemma 4": [_calls(r"<\|tool_call>", r"<tool_call\|>", call_syntax.gemma_call)],
    "LFM2": [_calls(r"<\|tool_call_start\|>", r"<\|tool_call_end\|>", call_syntax.python_calls)],
    "Olmo 3": [_calls("<function_calls>", "</function_calls>", call_syntax.python_calls)],
    "dialogue": [
        _calls(
            rf'(?=\[\{{(?:"id": "[^"]{{0,99}}", )?{_JSON_CALL})',
            None,
            call_syntax.json_calls,
        ),
    ],
}

# What is recognized in any model's text. A call without tags around it could be an answer in JSON.
COMMON: Format = [
    Region("reasoning", _REASONING_START, REASONING_END),
    _text("reasoning", r"<\|channel>(?:thought\n)?", r"<channel\|>"),
    _text("reasoning", _CHANNEL + r"analysis<\|message\|>", r"<\|end\|>"),
    _text("content", _CHANNEL + r"\w{1,20}<\|message\|>", r"<\|end\|>"),
    *(region for regions in FORMATS.values() for region in regions if region.closing),
]


def reasoning_of_template(renderer: Renderer) -> Format:
    """The tags that a chat template puts around a message's reasoning."""
    before, _, rest = renderer.probe([ASKING, ANSWERING | {"reasoning_content": OTHER}]).partition(
        OTHER
    )
    between, has_answer, _ = rest.partition(ANSWER)
    if not has_answer or not (openings := _TAG.findall(before)):
        return []
    opening, closings = openings[-1], _TAG.findall(between)
    before_answer = _TAG.findall(renderer.probe([ASKING, ANSWERING]).partition(ANSWER)[0])
    if not closings or before_answer[-1:] == [opening]:  # then that tag opens any message
        return []
    return [_text("reasoning", re.escape(opening), re.escape(closings[0]))]


def json_between_tags(turn: str) -> Format:
    """The format of a `turn` that is one call as JSON, with any text of the template around it.

    The nearest tag on each side belongs to the call. Tags beyond those may enclose all calls.
    """
    found = re.fullmatch(r"(?s)(.*?)(?:\[\s*\{.*\}\s*\]|\{.*\})(.*)", turn)
    if not found or not found[1].strip():
        return []
    before, after = ([x.strip() for x in _TAG.split(side)] for side in found.groups())

    def pattern(pieces: list[str]) -> str:
        return r"\s*".join(map(re.escape, filter(None, pieces)))

    opening = rf"(?:{pattern(before[:-2])}\s{{0,9}})?{pattern(before[-2:])}"
    closing = rf"{pattern(after[:2])}(?:\s*+{pattern(after[2:])})?"
    return [
        _calls(opening, closing if any(after) else rf"(?={opening})|\Z", call_syntax.json_calls)
    ]


def declared_format(tokenizer: Any, strict: bool) -> Format:
    """The format that a tokenizer's `response_template` describes.

    transformers' own parser is not used: one malformed call makes it raise for the whole turn, it
    takes an unclosed call as valid, and it keeps only the last stretch of content.

    Args:
        strict: Raise ValueError for a template that is not valid, rather than pass over it.
    """
    template = getattr(tokenizer, "response_template", None)
    try:
        fields = load_response_template(template).fields if template else {}
    except ValueError:
        if strict:
            raise
        return []
    regions = []
    for name, field in fields.items():
        if field.open_re is None:
            continue
        if name == "tool_calls":
            regions.append(Region("calls", field.open_re, field.close_re, _field_reader(field)))
        elif name == "content":
            regions.append(Region("content", field.open_re, field.close_re))
        elif name in REASONING_KEYS:
            # Some open wherever a closing tag lies ahead. Searching for that takes quadratic time.
            looks_ahead = "(?=" in field.open_re.pattern
            regions.append(Region("reasoning", field.open_re, field.close_re, None, looks_ahead))
    return regions


def _field_reader(field: Any) -> Reader:
    is_text = field.content in ("xml-inline", "kv-lines")
    is_text = is_text and "value_parser_by" not in field.content_args
    if is_text:  # the tool's schema knows better than the template whether 1.50 is a number
        field = replace(field, content_args=field.content_args | {"value_parser": None})

    def read(body: str, captures: Captures) -> list[Call]:
        try:
            value = process_field(body, field, captures)
        except (ValueError, KeyError):  # their messages repeat the whole call
            raise ValueError("it is not written in the format of a call") from None
        return [replace(call_syntax.from_object(item), is_text=is_text) for item in as_items(value)]

    return read


def stretches(regions: Format, text: str, stop: str = "") -> Iterator[Stretch]:
    """Split a turn's `text`, which the token `stop` follows, into consecutive stretches.

    Of regions that open at one place, spaces aside, the first in `regions` is taken.
    """
    whole, position = text + stop, 0
    firsts = {x: x.opening.match(text) if x.only_first else x.opening.search(text) for x in regions}
    upcoming = {region: found for region, found in firsts.items() if found}
    while position < len(text):
        # A pattern is searched for again only once its match is passed, so the text is read once.
        for region, found in upcoming.items():
            if found and found.start() < position:
                upcoming[region] = (
                    None if region.only_first else region.opening.search(text, position)
                )
        starts = {x: found.end() - len(found[0].lstrip()) for x, found in upcoming.items() if found}
        if not starts:
            break
        region = min(starts, key=starts.__getitem__)
        opened = upcoming[region]
        closed = _closing(region, opened, whole) if region.closing else None
        body_end, end = closed.span() if closed else (len(text), len(text))
        if end == position:  # nothing but two empty matches
            upcoming[region] = None
            continue
        outside = text[position : opened.start()]
        yield Stretch(None, outside, outside, {})
        captures = _captures(opened, closed)
        body, is_closed = text[opened.end() : body_end], bool(closed) or not region.closing
        yield Stretch(region, text[opened.start() : end], body, captures, is_closed)
        position = end
    yield Stretch(None, text[position:], text[position:], {})


def _closing(region: Region, opened: Any, text: str) -> Any:
    """The first closing, unless it lies inside an argument of a call that a later one completes."""
    closings = region.closing.finditer(text, opened.end())
    first = next(closings, None)
    if first and region.read:
        for closed in chain([first], islice(closings, _MOST_CLOSINGS)):
            with suppress(ValueError, RecursionError):
                region.read(text[opened.end() : closed.start()], _captures(opened, closed))
                return closed
    return first


def _captures(*matches: Any) -> Captures:
    groups = (found.groupdict().items() for found in matches if found)
    return {name: value for name, value in chain(*groups) if value is not None}
