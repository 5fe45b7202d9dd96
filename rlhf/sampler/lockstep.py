"""Keep the ranks in step while they sample from weights that ZeRO-3 leaves sharded.

Each pass then gathers every layer from all ranks, so all must run equally many passes, however
many turns their episodes have. Before each pass, every rank says what it needs. One that has
nothing to sample runs an idle pass whenever another has.
"""

from collections.abc import Callable
from enum import IntEnum

from torch import Tensor

from rlhf.batch import Sequences
from rlhf.engine.engine import Engine
from rlhf.models.policy import Policy

SECONDS_BETWEEN_CHECKS = 0.005


class _Need(IntEnum):
    NOTHING = 0  # its episodes have ended
    TIME = 1  # they are waiting for their environments
    PASS = 2


class Lockstep:
    """Every method is collective with every other."""

    def __init__(self, policy: Engine[Policy]) -> None:
        self._policy = policy

    def run_pass(self, forward: Callable[[], Tensor]) -> Tensor:
        self._policy.ranks.gather(_Need.PASS)
        return self._policy.run_pass(forward)

    def when_idle(self) -> float:
        """Returns the seconds for which this rank may wait for its environments."""
        return 0 if self._serve_others(_Need.TIME) is _Need.PASS else SECONDS_BETWEEN_CHECKS

    def finish(self) -> None:
        """Returns when the episodes of all ranks have ended."""
        while self._serve_others(_Need.NOTHING) is not _Need.NOTHING:
            pass

    def _serve_others(self, own: _Need) -> _Need:
        """Run an idle pass if any rank needs a pass. Returns the greatest need."""
        need = max(self._policy.ranks.gather(own))
        if need is _Need.PASS:
            model, idle = self._policy.model, Sequences.of([[0]])
            self._policy.run_pass(lambda: model.logits(model.body.hidden(idle, idle.ends)))
        return need
