"""A judge behind an OpenAI-compatible endpoint."""

import asyncio
import re
from collections.abc import Mapping, Sequence
from contextlib import closing
from typing import Any
from urllib.parse import urlsplit

from rlhf.errors import RLHFError
from rlhf.redaction import remember_secret
from rlhf.rewards.judge.rubric import CUT_OFF, Verdict
from rlhf.rewards.server import Server
from rlhf.user_code.event_loop import EventLoop

_ROUTE = "/chat/completions"
# The first character of a control token's name, in the forms that the common chat templates use.
_CONTROL_TOKEN = re.compile(
    r"<(?=[|｜]|\w{1,30}\|>|/s>|[be]os>|(?:start|end)_of_\w+>)|\[(?=/?(?:INST|SYSTEM_PROMPT)\])"
)


class RemoteJudge:
    def __init__(
        self,
        url: str,
        model: str,
        max_new_tokens: int,
        batch_size: int,
        token_env: str | None = None,
        timeout: float = 120,
        retries: int = 3,
        extra_body: Mapping[str, Any] = {},
    ) -> None:
        url, shown = _chat_url(url)
        self._server = Server(
            f"The judge at {shown}", url, token_env, retries, timeout, "timeout, in its args"
        )
        if fixed := sorted({"model", "messages", "stream", "n"} & set(extra_body)):
            raise RLHFError(f"The judge's extra_body can't set {fixed[0]!r}.")
        body = {"model": model, "temperature": 0, "max_tokens": max_new_tokens, **extra_body}
        self._body = {field: value for field, value in body.items() if value is not None}
        self._batch_size = batch_size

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
            answer, body = await self._server.post(self._body | {"messages": [message]})
        match answer:
            case {"choices": [{"message": dict(reply)} as choice, *_]}:
                text = reply.get("content")  # it is null for a refusal
                problem = CUT_OFF if choice.get("finish_reason") == "length" else None
                return Verdict(text if isinstance(text, str) else "", problem)
        raise self._server.unexpected("with a chat completion", body)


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
