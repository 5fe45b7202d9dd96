"""Recognise a prompt that the data already holds as the chat template would render it."""

import os
import re
from contextlib import suppress
from typing import Any

from rlhf.batch import Messages
from rlhf.chat.render import ANSWER, ANSWERING, ASKING, OTHER, QUESTION, Renderer, TemplateInputs
from rlhf.chat.tool_calls import name_of
from rlhf.errors import BadRow

_ADVICE = "Give the prompt as plain text or as messages."
_TAG = r"<[|｜][^<>\s]{1,40}>|</?(s|bos|think|\w+_of_turn)>|\[(INST|SYSTEM_PROMPT|gMASK)\]"
_ASSISTANTS_HEADER = re.compile(
    rf"({_TAG}) ?(assistant|model)[\n<]|<[|｜]\w*(assistant|bot)[^<>\s]*>|\[/INST\]\s*$",
    re.IGNORECASE,
)


def is_any_template(text: str) -> bool:
    """Whether the text begins with a tag of some chat template, and opens an assistant's turn."""
    return bool(re.match(rf"\s*({_TAG})", text) and _ASSISTANTS_HEADER.search(f"{text}\n"))


class PrerenderedPrompts:
    """The text that a template puts around a user's message, and the prompts that contain it.

    Attributes:
        tags: The added tokens in that text, such as <|im_start|>.
    """

    def __init__(self, tokenizer: Any, renderer: Renderer) -> None:
        prompt = ""  # a reward model's template may refuse a prompt without an answer
        with suppress(BadRow):
            prompt = renderer.render([ASKING], add_generation_prompt=True)
        opening, _, self._generation_prompt = prompt.partition(QUESTION)
        exchange = self._generation_prompt + ANSWER + opening  # if only one turn is allowed
        with suppress(BadRow):
            turns = [ASKING, ANSWERING, ASKING | {"content": OTHER}]
            exchange = renderer.render(turns).partition(QUESTION)[2]
        before_answer, _, after_answer = exchange.partition(OTHER)[0].partition(ANSWER)

        added = [token for token in tokenizer.get_added_vocab() if token.strip()]
        frame = opening + self._generation_prompt + before_answer + after_answer
        self.tags = [token for token in added if token in frame]
        bos = tokenizer.bos_token
        self._bos = bos if bos and opening.startswith(bos) else ""
        tags = [tag for tag in self.tags if tag != bos]
        # The examples are ChatML's. What closes a turn: <|im_end|>
        self._closers = tuple(tag for tag in tags if after_answer.lstrip().startswith(tag))
        # What comes before the user's text: <|im_start|>user
        header = os.path.commonprefix([opening[::-1], after_answer[::-1]])[::-1].strip()
        header = header.removeprefix("".join(self._closers[:1])).removeprefix(self._bos)
        self._user_header = header.strip()
        # What lies between the user's text and the assistant's: <|im_end|>\n<|im_start|>assistant
        self._handover = os.path.commonprefix([self._generation_prompt, before_answer]).strip()
        self._has_tagged_turns = any(tag in self._user_header + self._handover for tag in tags)
        # What a rendered prompt may start with, after any BOS.
        openers = [self._user_header, opening.removeprefix(self._bos).strip()]
        self._openers = tuple(filter(None, [*openers, *(tag for tag in tags if tag in opening)]))

    def text(self, prompt: Messages, inputs: TemplateInputs) -> str | None:
        """The text to tokenize if `prompt` is already rendered, and otherwise None.

        Raises BadRow if it is rendered only in part, or the row has more that cannot be added.
        """
        if [message["role"] for message in prompt] not in (["user"], ["system", "user"]):
            return None
        text = prompt[-1]["content"]
        if not self._handover or not self._is_rendered(text):
            return None
        problem = "the prompt is already rendered with the chat template"
        ends_open = text.rstrip().endswith(self._handover)
        if self._handover not in text or (text.rstrip().endswith(self._closers) and not ends_open):
            raise BadRow(f"{problem}, but does not end in an open turn of the assistant. {_ADVICE}")
        if len(prompt) > 1 and prompt[0]["content"].strip() not in text:
            raise BadRow(f"{problem}, so the system message cannot be added. {_ADVICE}")
        if any((name_of(tool) or "") not in text for tool in inputs.tools or ()):
            raise BadRow(f"{problem}, so the tools cannot be added. {_ADVICE}")
        return text if text.startswith(self._bos) else self._bos + text

    def frame(self, text: str) -> tuple[str, str]:
        """What comes before and after the last user's message in a rendered prompt."""
        end = text.rfind(self._handover)
        start = min(text.rfind(self._user_header, 0, end) + len(self._user_header), end)
        start = end - len(text[max(start, 0) : end].lstrip())
        return text[:start], text[end:]

    def _is_rendered(self, text: str) -> bool:
        """A prompt that merely mentions a tag, or quotes a transcript, is not rendered."""
        text = text.removeprefix(self._bos).strip()
        ends_open = text.endswith((self._handover, self._generation_prompt.strip()))
        if not self._has_tagged_turns:  # words such as "User:" also occur in ordinary text
            return text.startswith(self._openers) and ends_open
        if text.startswith(self._openers):
            return self._handover in text or text.endswith(self._closers)
        return ends_open and any(opener in text for opener in self._openers)
