"""Turn conversations into token ids with a chat template, checking that nothing is left out."""

import bisect
import hashlib
import itertools
import re
from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import cached_property
from typing import Any

import transformers

from rlhf.batch import Messages, Prompt
from rlhf.chat.excerpts import Excerpts
from rlhf.chat.frames import Frame, shape_of
from rlhf.chat.images import ImageTexts
from rlhf.chat.literal import LiteralTokenizer, is_think_tag, template_tags
from rlhf.chat.messages import as_messages, is_trained, reasoning_keys, with_response, with_system
from rlhf.chat.pieces import Located, MarkedConversation, Piece, control_words
from rlhf.chat.prerendered import PrerenderedPrompts
from rlhf.chat.render import NO_INPUTS, QUESTION, Renderer, TemplateInputs
from rlhf.chat.templates import bos_prefix
from rlhf.chat.terminators import Terminators
from rlhf.chat.tool_calls import Tools, select_tools
from rlhf.chat.turns import Span, TurnFinder
from rlhf.errors import BadRow, RLHFError
from rlhf.images.processor import ImageProcessor, NoImages
from rlhf.images.table import stock_ids
from rlhf.values import canonical

_ADVICE = "Set data.template to dialogue, or to a Jinja file of your own."
TOOLS_ADVICE = "Set data.template=tools, or give a Jinja file of your own."
_REASONING_ADVICE = (
    "Remove the reasoning, move it to where the template reads it (reasoning_content, or the "
    "content), or set data.template to one that shows it."
)
_PRERENDERED_NOTE = "prompt already rendered, and used as it is"
# How many tokens beyond a limit are read from a long text. A cut in the text changes how the last
# few tokens before it are split.
_TOKENS_PAST_LIMIT = 256
_MOST_FRAMES = 1000


@dataclass(frozen=True)
class Encoded:
    """A tokenized conversation of T tokens.

    Attributes:
        ids: [T]
        response: [T] True for the tokens that are trained on. Empty if they were not looked for.
        notes: What the data's summary should count about this row.
    """

    ids: list[int]
    response: list[bool]
    notes: frozenset[str] = frozenset()


@dataclass(eq=False)
class Chat:
    """A tokenizer with its chat template, and the settings that apply to every conversation.

    The template is read when it is first needed. Until then, `tokenizer.chat_template` may be set.
    Several methods take `max_tokens`: the caller will keep no more than that, so of a longer text
    only enough is tokenized to show that it is longer.

    Attributes:
        declared_stops: The `eos_token_id` of the model's generation config.
        system: A system message for conversations without one.
        template_args: Keyword arguments of the template. A row's own take precedence.
        today: The time that a template is told when it reads the clock.
        tools: The definitions of the run's tools. Every prompt shows them: see `with_tools`.
        has_environment: The run has an environment, which may bring further tools.
        ignored_columns: The canonical names of the columns that the template is not to see.
        shows_tools: Use the template named tool_use, also without `tools`: see `for_tools`.
        processor: The model's, for images. With one, a text starts with the BOS token that the
            tokenizer adds, as it does in transformers' processors.
    """

    tokenizer: Any
    declared_stops: int | Sequence[int] | None = None
    system: str | None = None
    template_args: Mapping[str, Any] = field(default_factory=dict)
    today: datetime = field(default_factory=datetime.now)
    tools: Tools = None
    has_environment: bool = False
    ignored_columns: frozenset[str] = frozenset()
    shows_tools: bool = False
    processor: ImageProcessor | NoImages = field(default_factory=NoImages)
    _frames: dict[Hashable, Frame | None] = field(default_factory=dict, init=False, repr=False)

    def for_tools(self, tools: Tools) -> "Chat":
        """The chat for a conversation with these tools, which may have a template of its own."""
        return self._tool_chat if tools else self

    @cached_property
    def stop_ids(self) -> list[int]:
        """The tokens that end a response: every EOS, and what ends an answer or a tool call."""
        terminators = [self.terminators.answer, self.terminators.call]
        if self.tools or self.has_environment:
            terminators.append(self.terminators.earlier_call)
        return list(dict.fromkeys([*self._eos_ids, *(x.token_id for x in terminators if x)]))

    @cached_property
    def literal(self) -> LiteralTokenizer:
        """Tokenizes text around a model's response, in which special tokens' names stay text."""
        tags = self._prerendered.tags if self.tokenizer.chat_template else []
        # Tags such as <think> belong to a response, even if the template also prints them.
        return LiteralTokenizer(
            self.tokenizer, self.images, [x for x in tags if not is_think_tag(x)]
        )

    @cached_property
    def strictly_literal(self) -> LiteralTokenizer:
        """As `literal`, but every tag of the template stays text, such as <tool_response>."""
        tags = [*self._prerendered.tags, *template_tags(self.tokenizer, self.renderer)]
        return LiteralTokenizer(self.tokenizer, self.images, tags)

    @cached_property
    def digest(self) -> str:
        """A hash that changes whenever the ids of some conversation would."""
        backend = getattr(self.tokenizer, "backend_tokenizer", None)
        rules = backend.to_str() if backend else sorted(self.tokenizer.get_vocab().items())
        sources = dict.fromkeys(chat.renderer.source for chat in (self, self._tool_chat))
        template = (*sources, self.system, sorted(self.template_args.items()))
        parts = (rules, template, self.tokenizer.special_tokens_map, self._eos_ids)
        agent = (self.tools, self.has_environment) if self.tools or self.has_environment else ()
        images = () if isinstance(self.processor, NoImages) else (self.processor.digest,)
        return hashlib.sha256(repr(parts + agent + images).encode()).hexdigest()

    @cached_property
    def images(self) -> ImageTexts:
        return ImageTexts(self.tokenizer, self.processor)

    @property
    def why_no_images(self) -> str | None:
        return self.processor.reason if isinstance(self.processor, NoImages) else None

    def with_tools(self, inputs: TemplateInputs, more: Tools = None) -> TemplateInputs:
        """A row's `inputs` with the tools that its prompt shows, out of the run's and `more`."""
        available = [*(self.tools or ()), *(more or ())]
        return replace(inputs, tools=select_tools(inputs.tools, available, self.has_environment))

    def require_shown(self, tools: Tools) -> None:
        """Raise RLHFError unless a prompt can show the definitions of these tools."""
        if not tools:
            return
        if self._tool_chat is not self:
            self._tool_chat.require_shown(tools)
            return
        inputs = TemplateInputs(tools)
        question = self._messages(QUESTION, inputs)
        marked = MarkedConversation(question, inputs, self._control_words, thorough=True)
        try:
            found = Located.parse(self.renderer.render(marked.messages, marked.inputs, True))
        except BadRow as fault:
            raise RLHFError(f"A prompt cannot be given tools: {fault}. {TOOLS_ADVICE}") from None
        if any(piece.turn < 0 for _, piece in marked.lost(found)):
            raise RLHFError(
                "The chat template leaves out the tools, so the model would not know of them. "
                + TOOLS_ADVICE
            )

    def prompt_text(self, prompt: Prompt, inputs: TemplateInputs = NO_INPUTS) -> str:
        """The text that the model continues when it answers `prompt`. It is not checked."""
        inputs = self.with_tools(inputs)
        if (chat := self.for_tools(inputs.tools)) is not self:
            return chat.prompt_text(prompt, inputs)
        messages = self._messages(prompt, inputs)
        text = self._prerendered.text(messages, inputs)
        return text or self.renderer.render(messages, inputs, add_generation_prompt=True)

    def row_prompt_text(self, prompt: Prompt, columns: Mapping[str, Any]) -> str:
        """`prompt_text` with the tools and template arguments that a row's `columns` hold."""
        return self.prompt_text(prompt, self.row_inputs(columns))

    def row_inputs(self, columns: Mapping[str, Any], more: Tools = None) -> TemplateInputs:
        """What the template gets for a row. `more` are the tools of its episode's environment."""
        read = {k: x for k, x in columns.items() if canonical(k) not in self.ignored_columns}
        return self.with_tools(TemplateInputs.of_row(read), more)

    def prompt_ids(self, prompt: Prompt, inputs: TemplateInputs = NO_INPUTS) -> list[int]:
        """The ids of `encode_prompt`."""
        return self.encode_prompt(prompt, inputs).ids

    def encode_prompt(
        self, prompt: Prompt, inputs: TemplateInputs = NO_INPUTS, max_tokens: int | None = None
    ) -> Encoded:
        """Tokenize a prompt for sampling. Raises BadRow if the template leaves out a piece."""
        text, notes = self.checked_prompt_text(prompt, inputs)
        return Encoded(self.tokenize(text, max_tokens)["input_ids"], [], frozenset(notes))

    def checked_prompt_text(self, prompt: Prompt, inputs: TemplateInputs) -> tuple[str, set[str]]:
        """The text of `encode_prompt`, and what the data's summary should count about it."""
        inputs = self.with_tools(inputs)
        if (chat := self.for_tools(inputs.tools)) is not self:
            return chat.checked_prompt_text(prompt, inputs)
        messages, notes = self._messages(prompt, inputs), self._argument_notes(inputs)
        if text := self._prerendered.text(messages, inputs):
            notes.add(_PRERENDERED_NOTE)
        else:
            text, _ = self._render_checked(messages, inputs, [], notes, is_prompt=True)
        return text, notes

    def encode(
        self,
        messages: Messages,
        first_response: int = 0,
        inputs: TemplateInputs = NO_INPUTS,
        max_tokens: int | None = None,
        mark_response: bool = True,
    ) -> Encoded:
        """Tokenize a whole conversation. Raises BadRow if the template leaves out a piece.

        The assistant's messages from the index `first_response` on are the response. Its tokens are
        looked for only with `mark_response`, since a reward model has no need of them.
        """
        if (chat := self.for_tools(inputs.tools)) is not self:
            return chat.encode(messages, first_response, inputs, max_tokens, mark_response)
        if mark_response and self.terminators.answer is None:
            raise RLHFError(
                "The chat template puts no special token after the assistant's turn, so the model "
                f"could not learn to stop. {_ADVICE}"
            )
        inputs = self.with_tools(inputs)
        given, messages = len(messages), self._messages(messages, inputs)
        first_response += len(messages) - given  # a system message may have been added
        notes = self._argument_notes(inputs)
        turns = [
            i for i in range(first_response, len(messages)) if messages[i]["role"] == "assistant"
        ]
        if mark_response and not all(is_trained(messages[turn]) for turn in turns):
            turns = [turn for turn in turns if is_trained(messages[turn])]
            notes.add("turns not trained, as their loss or weight says")

        spans: list[Span] = []
        if continued := self._continue_prerendered(messages, inputs):
            text, span = continued
            spans = [span] if turns else []
            notes.add(_PRERENDERED_NOTE)
        else:
            text, spans = self._render_checked(messages, inputs, turns, notes, mark_response)
        tokens = self.tokenize(text, max_tokens, return_offsets_mapping=mark_response)
        response = _tokens_in(spans, tokens["offset_mapping"]) if mark_response else []
        return Encoded(tokens["input_ids"], response, frozenset(notes))

    def scored_text(self, prompt: Prompt, response: str) -> str:
        """The text of a prompt with its response. It is not checked."""
        messages = self._messages(with_response(prompt, response), NO_INPUTS)
        continued = self._continue_prerendered(messages, NO_INPUTS)
        return continued[0] if continued else self.renderer.render(messages)

    def checked_text(self, messages: Messages) -> str:
        """The text of a conversation. Raises BadRow if the template leaves out a piece."""
        return self._render_checked(self._messages(messages, NO_INPUTS), NO_INPUTS, [], set())[0]

    def prerendered_frame(self, prompt: Prompt, inputs: TemplateInputs) -> tuple[str, str] | None:
        """If `prompt` is already rendered, its text before and after the last user's message."""
        messages = as_messages(prompt)
        is_rendered = self._prerendered.text(messages, inputs) is not None
        return self._prerendered.frame(messages[-1]["content"]) if is_rendered else None

    def tokenize(self, text: str, max_tokens: int | None = None, **options: Any) -> Any:
        """The tokenizer's output for `text`. See the class for `max_tokens`.

        By default no special tokens are added: the template has put in those that it wants, and
        more would double the BOS.
        """
        options.setdefault("add_special_tokens", False)
        if (expanded := self.images.expand(text)).images:
            tokens = self._tokenize_whole(expanded.text, **options)
            spans = [expanded.span_with_marks(*x) for x in tokens.get("offset_mapping") or ()]
            return {
                "input_ids": expanded.with_image_ids(tokens["input_ids"]),
                "offset_mapping": spans,
            }
        enough = len(text) if max_tokens is None else max_tokens + _TOKENS_PAST_LIMIT
        characters = 16 * enough
        while characters < len(text):
            tokens = self._tokenize_whole(text[:characters], **options)
            if len(tokens["input_ids"]) > enough:
                return tokens
            characters *= 4
        return self._tokenize_whole(text, **options)

    def decode(self, response: Sequence[int]) -> str:
        """A response's text with its special tokens, but without the stop token that ended it."""
        stopped = bool(response) and response[-1] in self.stop_ids
        ids = response[:-1] if stopped else response
        return self.tokenizer.decode(ids, clean_up_tokenization_spaces=False)

    def decode_whole(self, ids: Sequence[int]) -> str:
        """Any ids as text. Those of images become the placeholder, as in stock transformers."""
        return self.tokenizer.decode(stock_ids(ids), clean_up_tokenization_spaces=False)

    def _tokenize_whole(
        self, text: str, add_special_tokens: bool, return_offsets_mapping: bool = False, **more: Any
    ) -> Any:
        """transformers' wrapper adds a third to the time, so it is skipped where possible."""
        core = self._plain_core
        # The wrapper resets these three, which an earlier call may have left set.
        if not core or more or core.truncation or core.padding or core.encode_special_tokens:
            options = {"return_offsets_mapping": return_offsets_mapping, **more}
            return self.tokenizer(text, add_special_tokens=add_special_tokens, **options)
        found = core.encode(text, add_special_tokens=add_special_tokens)
        return {"input_ids": found.ids, "offset_mapping": return_offsets_mapping and found.offsets}

    @cached_property
    def _plain_core(self) -> Any:
        """The `tokenizers.Tokenizer` inside, unless the class has its own way to call it."""
        cls, stock = type(self.tokenizer), transformers.TokenizersBackend
        methods = ("__call__", "_encode_plus", "_switch_to_input_mode")
        is_stock = all(getattr(cls, x, None) is getattr(stock, x, None) for x in methods)
        is_plain = is_stock and not self.tokenizer.split_special_tokens
        return self.tokenizer.backend_tokenizer if is_plain else None

    def _messages(self, prompt: Prompt, inputs: TemplateInputs) -> Messages:
        return self.renderer.prepare(as_messages(with_system(prompt, self.system)), inputs)

    def _argument_notes(self, inputs: TemplateInputs) -> set[str]:
        unread = [name for name in inputs.args if not self.renderer.reads(name)]
        return {f"chat_template_kwargs has {x!r}, which the template does not read" for x in unread}

    def _render_checked(
        self,
        messages: Messages,
        inputs: TemplateInputs,
        responses: list[int],
        notes: set[str],
        finds_spans: bool = False,
        is_prompt: bool = False,
    ) -> tuple[str, list[Span]]:
        """The text, after `_check`. With `finds_spans`, also where the `responses` lie in it."""
        text = self.renderer.render(messages, inputs, is_prompt)
        shape = None if inputs.tools or inputs.args else shape_of(messages, self._control_words)
        key = (shape, is_prompt, finds_spans and tuple(responses))
        frame = self._frames.get(key)
        if frame and (known := frame.spans(messages, text)) is not None:
            return text + frame.appended, known
        marked, found = self._check(messages, inputs, responses, notes, is_prompt)
        is_typical = bool(shape) and found.text == text and len(found.spans) == len(messages)
        whole, spans = text, list[Span]()
        if finds_spans:
            finder = TurnFinder(self.renderer, self.terminators, marked, found)
            spans, whole = finder.spans(responses, text)
            is_typical &= not finder.has_compared_text
        if is_typical and len(self._frames) < _MOST_FRAMES:
            self._frames[key] = Frame.learn(messages, found, spans, whole[len(text) :])
        return whole, spans

    def _check(
        self,
        messages: Messages,
        inputs: TemplateInputs,
        responses: list[int],
        notes: set[str],
        is_prompt: bool = False,
    ) -> tuple[MarkedConversation, Located]:
        """Raise BadRow if the template leaves out a piece of the conversation.

        The exception is the reasoning of earlier turns. Many templates remove it on purpose, and
        the model never sees it when it is used. That adds to `notes` instead. But if such a turn is
        one of `responses`, the template must show its reasoning when the turn comes last.

        Returns:
            The conversation with markers, and where its pieces are in the rendered text.
        """

        def render(marked: MarkedConversation, part: Messages | None = None) -> Located:
            text = self.renderer.render(part or marked.messages, marked.inputs, is_prompt)
            return Located.parse(text)

        def shows_when_last(index: int, turn: int) -> bool:
            with suppress(BadRow):
                if index in render(checked, [*excerpts.before(turn), checked.messages[turn]]).spans:
                    return True
            return index in render(checked, checked.messages[: turn + 1]).spans

        marked = checked = MarkedConversation(messages, inputs, self._control_words, thorough=False)
        found = found_in_checked = render(marked)
        if not marked.is_complete:
            checked = MarkedConversation(messages, inputs, self._control_words, thorough=True)
            found_in_checked = render(checked)
        excerpts, trained = Excerpts(checked), set(responses)
        for index, piece in checked.lost(found_in_checked):
            is_allowed = piece.is_reasoning and (is_prompt or piece.turn < len(messages) - 1)
            if is_allowed and piece.turn in trained:
                is_allowed = shows_when_last(index, piece.turn)
            if not is_allowed:
                advice = _advice(piece, messages)
                raise BadRow(f"the chat template leaves out {piece.name}. {advice}")
            notes.add("reasoning of earlier turns removed by the chat template")
        return marked, found

    def _continue_prerendered(
        self, messages: Messages, inputs: TemplateInputs
    ) -> tuple[str, Span] | None:
        """If the prompt is already rendered: the whole text, and the span of the response in it."""
        start = next((i for i, x in enumerate(messages) if x["role"] == "assistant"), len(messages))
        prompt = self._prerendered.text(messages[:start], inputs)
        if prompt is None:
            return None
        response = messages[-1]
        if start != len(messages) - 1 or "tool_calls" in response or reasoning_keys(response):
            raise BadRow(
                "the prompt is already rendered with the chat template, so only a response of "
                "plain text can follow it. Give the prompt as plain text or as messages."
            )
        text, terminator = response["content"], self.terminators.answer
        if terminator and text.rstrip().endswith(terminator.name):
            text = text.rstrip()
        elif terminator:
            text += terminator.closing
        return prompt + text, (len(prompt), len(prompt) + len(text))

    @cached_property
    def _eos_ids(self) -> list[int]:
        stops = self.declared_stops
        declared = [stops] if isinstance(stops, int) else stops or []
        return [i for i in (*declared, self.tokenizer.eos_token_id) if i is not None]

    @cached_property
    def renderer(self) -> Renderer:
        for_tools = self.shows_tools or bool(self.tools)
        prefix = "" if self.why_no_images else bos_prefix(self.tokenizer)
        return Renderer(
            self.tokenizer, self.template_args, self.today, self.images, for_tools, prefix
        )

    @cached_property
    def _tool_chat(self) -> "Chat":
        named = self.tokenizer.chat_template
        has_other = isinstance(named, dict) and "tool_use" in named
        is_chosen = self.shows_tools or self.tools
        return replace(self, shows_tools=True) if has_other and not is_chosen else self

    @cached_property
    def terminators(self) -> Terminators:
        return Terminators(self.tokenizer, self.renderer, self._eos_ids)

    @cached_property
    def _prerendered(self) -> PrerenderedPrompts:
        return PrerenderedPrompts(self.tokenizer, self.renderer)

    @cached_property
    def _control_words(self) -> re.Pattern[str]:
        return control_words(self.renderer.source)


def _advice(lost: Piece, messages: Messages) -> str:
    if lost.is_reasoning:
        return _REASONING_ADVICE
    if lost.turn < 0:
        return f"{TOOLS_ADVICE} If the model is not to see them, set data.ignore_columns=tools."
    message = messages[lost.turn]
    return TOOLS_ADVICE if "tool_calls" in message or message["role"] == "tool" else _ADVICE


def _tokens_in(spans: list[Span], offsets: list[Span]) -> list[bool]:
    """For each token, whether it overlaps a span.

    So a token that straddles the prompt's end belongs to the response. The first token of a row is
    never trained, since there is nothing to predict it from.
    """
    if len(spans) == 1:  # the same rule, three times as fast
        ((start, end),) = spans
        overlaps = [low < end and (high > start or low >= start) for low, high in offsets]
        return [False, *overlaps[1:]] if overlaps else []
    spans = sorted(spans)
    starts = [start for start, _ in spans]
    reach = [0, *itertools.accumulate((end for _, end in spans), max)]  # of the first so many spans
    return [
        index > 0 and low < reach[bisect.bisect_left(starts, max(high, low + 1))]
        for index, (low, high) in enumerate(offsets)
    ]
