"""An episode that is played a few tokens at a time, and that a checkpoint can hold.

All that is stored is what the policy wrote. A resumed run starts the episode again, and answers its
requests from that record. So the environment is reset with the same seed and gets the same actions,
which rebuilds its state. An agent is started again, and gets the same replies.
"""

import base64
import json
import zlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from rlhf.environments.contracts import warn_once
from rlhf.episodes import Episode, FailedEpisode
from rlhf.rollout.interleave import Playing
from rlhf.rollout.play import Awaited, Play, Wait, all_awaited
from rlhf.sampler.interface import PER_TOKEN, Completion, Request

StoredTurn = dict[str, Any]  # in plain JSON

_DIVERGED = (
    "An episode that the checkpoint held has met another answer of its environment, or another "
    "token limit. Such episodes are sampled anew from that turn on, so the run is not the same."
)


class Resumable:
    """Stands between an episode and the sampler, and records or replays the completions.

    Attributes:
        result: None until the episode has ended.
    """

    def __init__(self, play: Play, turns: Sequence[StoredTurn] = ()) -> None:
        self._play = play
        self._turns = {turn["request"]: turn for turn in turns}  # by their requests' checksums
        self._unasked = set(self._turns)
        self._awaited: Sequence[Awaited] | None = None  # what `play` last yielded
        self._so_far: dict[int, Completion | None] = {}  # for each request of those, by its branch
        self.result: Episode | FailedEpisode | None = None

    @property
    def turns(self) -> list[StoredTurn]:
        """What the policy has written. Some may be unfinished."""
        return list(self._turns.values())

    @property
    def written(self) -> int:
        return sum(turn["length"] for turn in self._turns.values())

    def play_until(
        self, written: int, policy_version: int
    ) -> Playing[Episode | FailedEpisode | None]:
        """Play on to the end, or until the policy has written `written` tokens in all.

        Requests that run at once may each take all the room that is left.
        """
        running: dict[int, Request] = {}  # by branch, as the sampler has them
        if self._awaited is None:
            self._resume(partial(next, self._play))
        while self.result is None:
            requests = {x.branch: x for x in self._awaited or () if isinstance(x, Request)}
            futures = [x for x in self._awaited or () if not isinstance(x, Request)]
            if whole := next((x for x in self._so_far.values() if x and x.is_whole), None):
                del self._so_far[whole.request.branch]
                self._resume(partial(self._play.send, whole))
                continue
            for branch, request in requests.items():
                if branch not in running and (room := written - self.written) > 0:
                    so_far = self._so_far[branch]
                    limit = min(request.max_new_tokens, room + (len(so_far.ids) if so_far else 0))
                    running[branch] = replace(
                        request,
                        max_new_tokens=limit,
                        may_continue=True,
                        policy_version=policy_version,
                        so_far=so_far,
                    )
            if requests and not running:
                break
            try:
                answer = yield [*running.values(), *futures]
            except Exception as error:
                self._resume(partial(self._play.throw, error))
                continue
            if isinstance(answer, Completion):
                request = requests[running.pop(answer.request.branch).branch]
                self._so_far[request.branch] = replace(answer, request=request)
                checksum = _checksum(request)
                self._turns[checksum] = _stored(answer, checksum)
            else:
                self._resume(partial(self._play.send, answer))
        return self.result

    def _resume(self, resume: Callable[[], Wait]) -> None:
        try:
            self._awaited = all_awaited(resume())
        except StopIteration as end:
            self.result, self._awaited = end.value, []
        for request in self._awaited:
            if isinstance(request, Request) and request.branch not in self._so_far:
                self._so_far[request.branch] = self._recorded(request)
        # An agent's requests may come in another order, so its records wait for its end.
        can_ask = any(not isinstance(x, Request) for x in self._awaited)
        if self._unasked and not can_ask and not any(self._so_far.values()):
            warn_once(_DIVERGED)
            self._turns = {k: x for k, x in self._turns.items() if k not in self._unasked}
            self._unasked.clear()

    def _recorded(self, request: Request) -> Completion | None:
        """What the checkpoint held of this turn."""
        if not self._unasked or (checksum := _checksum(request)) not in self._unasked:
            return None
        self._unasked.remove(checksum)
        turn = self._turns[checksum]
        arrays = {x: np.frombuffer(base64.b64decode(turn[x]), PER_TOKEN[x]) for x in PER_TOKEN}
        return Completion(request, stopped=turn["stopped"], **arrays)


def _checksum(request: Request) -> int:
    settings = (request.seed, request.max_new_tokens, request.stop_strings)
    return zlib.crc32(request.prompt_ids.tobytes(), zlib.crc32(json.dumps(settings).encode()))


def _stored(completion: Completion, checksum: int) -> StoredTurn:
    arrays = {x: base64.b64encode(getattr(completion, x).tobytes()).decode() for x in PER_TOKEN}
    about = {"request": checksum, "length": len(completion.ids), "stopped": completion.stopped}
    return about | arrays
