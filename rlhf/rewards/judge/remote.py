"""A judge behind an OpenAI-compatible endpoint."""

import asyncio
import logging
import re
from collections.abc import Mapping, Sequence
from contextlib import closing
from typing import Any
from urllib.parse import urlsplit

from rlhf.errors import RLHFError
from rlhf.images.marks import inline_part, with_parts
from rlhf.redaction import remember_secret
from rlhf.rewards.judge.rubric import CUT_OFF, MAX_NEW_TOKENS, Verdict
from rlhf.rewards.server import BadRequest, Server, TextRefused
from rlhf.user_code.event_loop import EventLoop

log = logging.getLogger(__name__)

_ROUTE = "/chat/completions"
# The first character of a control token's name, in the forms that the common chat templates use.
_CONTROL_TOKEN = re.compile(
    r"<(?=[|｜]|\w{1,30}\|>|/s>|[be]os>|(?:start|end)_of_\w+>)|\[(?=/?(?:INST|SYSTEM_PROMPT)\])"
)
_LIMITS = ("max_tokens", "max_completion_tokens")
_NORMAL_ENDS = ("none", "", "stop", "eos", "eos_token", "end_turn", "stop_sequence", "complete")
# A little more text than one token holds in any tokenizer: some digits, CJK characters, or a word.
_TOKEN = re.compile(r"\d{1,4}|[\u2e80-\ud7ff]{1,3}|[^\W\d\u2e80-\ud7ff]{1,16}")
_SMALLEST_CONTEXT = 512


class RemoteJudge:
    def __init__(
        self,
        url: str,
        model: str,
        max_new_tokens: int | None,
        batch_size: int,
        token_env: str | None = None,
        timeout: float = 120,
        retries: int | None = None,
        extra_body: Mapping[str, Any] = {},
    ) -> None:
        url, shown = _chat_url(url)
        self._server = Server(
            f"The judge at {shown}", url, token_env, retries, timeout, "timeout, in its args"
        )
        if fixed := sorted({"model", "messages", "stream", "n"} & set(extra_body)):
            raise RLHFError(f"The judge's extra_body can't set {fixed[0]!r}.")
        self._batch_size, self._fields = batch_size, {"model": model, **extra_body}
        # The fields that the user has left to us. They change to suit the server's model.
        self._defaults = {} if "temperature" in extra_body else {"temperature": 0}
        self._may_lift_limit = max_new_tokens is None
        if "max_tokens" not in extra_body and not extra_body.get("max_completion_tokens"):
            self._defaults["max_tokens"] = max_new_tokens or MAX_NEW_TOKENS
        elif max_new_tokens:
            raise RLHFError(
                "The judge's max_new_tokens has no effect if extra_body sets the limit."
            )

    def verdicts(self, questions: Sequence[str]) -> list[Verdict]:
        with closing(EventLoop()) as loop:  # closing it cancels the requests that a failure leaves
            return loop.run_here(self._ask_all(questions))

    async def _ask_all(self, questions: Sequence[str]) -> list[Verdict]:
        slots = asyncio.Semaphore(self._batch_size)
        return await asyncio.gather(*(self._ask(question, slots) for question in questions))

    async def _ask(self, question: str, slots: asyncio.Semaphore) -> Verdict:
        # The server would turn a control token's name into that token, with which a response could
        # end the turn and forge a verdict. A zero-width space inside the name keeps it text.
        message = {"role": "user", "content": _CONTROL_TOKEN.sub("\\g<0>\u200b", question)}
        async with slots:
            try:
                return await self._complete(message)
            except TextRefused as refusal:
                return Verdict("", str(refusal))

    async def _complete(self, message: dict[str, str]) -> Verdict:
        """Each further request follows a change of the defaults, which is never taken back."""
        defaults = dict(self._defaults)
        fields = {key: x for key, x in (defaults | self._fields).items() if x is not None}
        messages = [with_parts(message, inline_part)]
        try:
            answer, body = await self._server.post(fields | {"messages": messages})
        except BadRequest as error:
            if "max_tokens" in defaults and "max_completion_tokens" in error.reason:
                self._replace_default("max_tokens", "max_completion_tokens")
            elif "temperature" in defaults and "temperature" in error.reason:
                self._replace_default("temperature")
            else:
                raise
            return await self._complete(message)
        if (verdict := _verdict(answer, message["content"])) is None:
            raise self._server.unexpected("with a chat completion", body)
        if verdict.problem == CUT_OFF and self._may_lift_limit and _was_reasoning(answer, verdict):
            for limit in defaults.keys() & _LIMITS:
                self._replace_default(limit)
                return await self._complete(message)
        return verdict

    def _replace_default(self, field: str, by: str | None = None) -> None:
        if field in self._defaults:  # another request may have found it out already
            log.info("The judge's model is asked without %s, which doesn't suit it.", field)
            value = self._defaults.pop(field)
            if by:
                self._defaults[by] = value


def _verdict(answer: Any, question: str) -> Verdict | None:
    """None if the answer is no chat completion."""
    match answer:
        case {"choices": [{"message": dict(reply)} as choice, *_]}:
            text, end = _text(reply.get("content")), str(choice.get("finish_reason")).lower()
        case _:
            return None
    match answer:
        case {"usage": {"prompt_tokens": int(count)}} if _is_truncated(question, count):
            return Verdict(text, f"the server read only {count} tokens of the question")
    if end in ("length", "max_tokens"):
        return Verdict(text, CUT_OFF)
    if end not in _NORMAL_ENDS or choice.get("error"):
        return Verdict(text, f"the server broke it off (finish_reason: {end:.40})")
    return Verdict(text)


def _text(content: Any) -> str:
    """The content is text, a list of parts that may include reasoning, or null for a refusal."""
    match content:
        case str(text) | {"type": "text" | "output_text", "text": str(text)}:
            return text
        case list(parts):
            return "".join(map(_text, parts))
    return ""


def _was_reasoning(answer: Any, verdict: Verdict) -> bool:
    """Whether reasoning has used up tokens that the limit meant for the verdict."""
    match answer:
        case {"usage": {"completion_tokens_details": {"reasoning_tokens": int(count)}}} if count:
            return True
    reply = answer["choices"][0]["message"]
    has_reasoning = any(value for key, value in reply.items() if key.startswith("reasoning"))
    return has_reasoning or not verdict.text.strip() or "think>" in verdict.text


def _is_truncated(question: str, read: int) -> bool:
    """Ollama drops what its context can't hold, and only its count of tokens shows that.

    The count is then too low for the text, or is exactly a context's size. 0 means "not counted".
    """
    fewest = len(_TOKEN.findall(question))
    is_full = read >= 4 * _SMALLEST_CONTEXT and read.bit_count() == 1
    return is_full or (fewest > _SMALLEST_CONTEXT and 0 < read < 0.8 * fewest)


def _chat_url(base_url: str) -> tuple[str, str]:
    """The URL to post to, and the same for messages: without a login or a query."""
    try:
        parts = urlsplit(base_url)
    except ValueError:
        parts = urlsplit("")
    if parts.scheme not in ("http", "https") or not parts.hostname:
        raise RLHFError("The judge's url must start with http:// or https:// and a host.")
    for secret in filter(None, (parts.password, parts.query)):
        remember_secret(secret)
    parts = parts._replace(path=parts.path.rstrip("/").removesuffix(_ROUTE) + _ROUTE)
    return parts.geturl(), f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"
