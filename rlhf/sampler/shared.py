"""Sample from a policy that is split over a group of ranks, which therefore decode together.

Each rank goes on playing its own episodes. Before each step, the ranks tell each other their new
requests. So all schedule and run the same passes, and each keeps its own completions.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import torch

from rlhf.engine.engine import Engine
from rlhf.engine.groups import Group
from rlhf.errors import RLHFError
from rlhf.images.table import images_in
from rlhf.models.install.changes import Changes
from rlhf.models.install.probe import count_probes, probe_rows, why_it_differs
from rlhf.models.install.tensor_parallel import TensorSplit
from rlhf.models.policy import Policy
from rlhf.sampler.interface import Completion, Request, Sampler
from rlhf.sampler.lockstep import SECONDS_BETWEEN_CHECKS


class TensorParallel:
    """Every method is collective."""

    def __init__(self, policy: Engine[Policy], group: Group) -> None:
        self._policy, self.group = policy, group
        self._split = TensorSplit(policy.model.body.module, group.size)

    @contextmanager
    def weights(self) -> Iterator[None]:
        """Around a rollout, in place of `Engine.gathered`."""
        body, split = self._policy.model.body, self._split
        cache_bytes = body.installed.cache_bytes_per_token // split.cache_parts
        with (
            self._policy.resharded(split.cuts(self.group.rank)),
            split.communicating(self.group),
            Changes() as changes,
        ):
            changes.set(
                body, "installed", replace(body.installed, cache_bytes_per_token=cache_bytes)
            )
            yield

    @torch.no_grad()
    def why_it_fails(self) -> str | None:
        """None if the split policy gives the whole one's hidden states."""
        if self._split.problem:
            return self._split.problem
        body = self._policy.model.body
        probe = probe_rows(body.module, count_probes(body.module))
        states = partial(body.hidden, probe, torch.arange(len(probe.ids)))
        expected = self._policy.run_pass(states)
        with self.weights():
            problem = why_it_differs(states, expected, body.module)
        problem = problem if expected.isfinite().all() else None  # the run will say where
        problem = next(filter(None, self._policy.ranks.gather(problem)), None)
        return problem and f"a pass with split weights {problem}"


class SharedSampler(Sampler):
    """One rank's view of its group's sampler. `step`, `when_idle` and `finish` are collective."""

    def __init__(self, sampler: Sampler, group: Group) -> None:
        self._sampler, self._group = sampler, group
        self._own: dict[tuple[int, int], Request] = {}  # under way, by their key in the group
        self._unsent: list[Request | int] = []  # new requests, and ids to release
        self._failure: Exception | None = None  # of a step, which all the group's ranks meet

    def add(self, request: Request) -> None:
        shared = replace(request, id=self._shared_id(request.id))
        self._own[shared.key] = request
        self._unsent.append(shared)

    def release(self, request_id: int) -> None:
        self._unsent.append(self._shared_id(request_id))

    @property
    def has_requests(self) -> bool:
        return bool(self._own)

    def capacity(self) -> float | None:
        of_group = self._sampler.capacity()
        return of_group and max(of_group // self._group.size, 1)

    def step(self) -> list[Completion]:
        self._exchange(has_finished=False)
        ended = self._step()
        if self._failure:
            raise self._failure
        return ended

    def when_idle(self) -> float:
        """Returns the seconds for which this rank may wait for its environments."""
        self.step()
        return 0 if self._sampler.has_requests else SECONDS_BETWEEN_CHECKS

    def finish(self) -> None:
        """Returns when the episodes of all the group's ranks have ended."""
        while not self._exchange(has_finished=True):
            self._step()
        if self._failure:
            raise self._failure

    def close(self) -> None:
        sampler = self._sampler
        sampler.close()
        self.decode_steps = sampler.decode_steps
        if self._group.rank == 0:
            self.decoded_tokens, self.most_running = sampler.decoded_tokens, sampler.most_running

    def _exchange(self, has_finished: bool) -> bool:
        """Returns whether all ranks have finished."""
        unsent, self._unsent = self._unsent, []
        # An image that a tool has returned becomes known to the ranks that unpickle its file.
        files = [
            x.file for new in unsent if isinstance(new, Request) for x in images_in(new.prompt_ids)
        ]
        news, finished, _ = zip(*self._group.gather((unsent, has_finished, files)), strict=True)
        for new in (new for of_rank in news for new in of_rank):
            if isinstance(new, Request):
                self._sampler.add(new)
            else:
                self._sampler.release(new)
        return all(finished)

    def _step(self) -> list[Completion]:
        try:
            ended = self._sampler.step() if self._sampler.has_requests and not self._failure else []
        except (RLHFError, OSError) as error:
            ended, self._failure = [], error
        own = (x for x in ended if x.request.key in self._own)
        return [replace(x, request=self._own.pop(x.request.key)) for x in own]

    def _shared_id(self, request_id: int) -> int:
        return request_id * self._group.size + self._group.rank
