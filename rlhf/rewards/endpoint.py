"""A reward model behind HTTP: {"prompts", "responses"} goes out, and {"rewards"} comes back."""

import logging
from collections.abc import Sequence
from functools import cache
from typing import Any

from rlhf.chat.encoder import Chat
from rlhf.config.rewards import RewardTermConfig
from rlhf.config.secrets import resolve
from rlhf.images.marks import inline_part, prompt_with_parts
from rlhf.rewards.scores import RewardInput, Score, query_text
from rlhf.rewards.server import BadRequest, Server, TextRefused

log = logging.getLogger(__name__)


class Endpoint:
    """An async reward function that asks a server.

    Attributes:
        chat: The policy's. With it, a request also has the `query` that OpenRLHF's server reads.
    """

    def __init__(self, settings: RewardTermConfig) -> None:
        self.chat: Chat | None = None
        self._batch_size, self._has_warned = settings.batch_size, False
        self._server = Server(
            f"The reward at {settings.url}",  # in which any secret is still a reference
            str(resolve(settings.url)),
            settings.token_env,
            settings.retries,
            settings.timeout,
            "reward.timeout",
        )

    async def __call__(self, _inputs: Sequence[RewardInput]) -> list[Any]:
        rewards = []
        for start in range(0, len(_inputs), self._batch_size):
            rewards += await self._score(_inputs[start : start + self._batch_size])
        return rewards

    async def _score(self, batch: Sequence[RewardInput]) -> list[Any]:
        """A batch with a text that the server refuses is halved, until that text is alone."""
        try:
            answer, body = await self._post(batch)
        except TextRefused as refusal:
            if half := len(batch) // 2:
                return await self._score(batch[:half]) + await self._score(batch[half:])
            if not self._has_warned:
                self._has_warned = True
                log.warning("Responses get no score where %s.", refusal)
            return [Score(None, is_unknown=True)]
        rewards = answer.get("rewards") if isinstance(answer, dict) else answer
        if not isinstance(rewards, list) or len(rewards) != len(batch):
            raise self._server.unexpected(f'{{"rewards": [{len(batch)} numbers]}}', body)
        return rewards

    async def _post(self, batch: Sequence[RewardInput]) -> tuple[Any, bytes]:
        part = cache(inline_part)
        prompts = [prompt_with_parts(x.prompt, part) for x in batch]
        request = {"prompts": prompts, "responses": [x.response for x in batch]}
        if not (chat := self.chat):
            return await self._server.post(request)
        try:
            return await self._server.post(
                request | {"query": [query_text(x, chat) for x in batch]}
            )
        except BadRequest:  # a strict server takes no field that it doesn't know
            answered = await self._server.post(request)
            self.chat = None
            return answered
