"""Tell the user what went wrong in a rollout's environments: each kind of problem once a run."""

import logging
import re

from rlhf.episodes import EndReason, Rollout
from rlhf.errors import RLHFError

log = logging.getLogger(__name__)

_MOST_KINDS = 10  # of one message, in case the texts of a problem never repeat
_FAILED = (
    "The environment failed in an episode of %s. Such episodes are left out. In training, the "
    "metrics env/end/error and env/end/timeout count them.\n%s"
)
_TIMED_OUT = (
    "An episode of %s was ended by env.timeout, and is scored as unfinished. The metric "
    "env/end/timeout counts such episodes.\n%s"
)
_AT_LIMIT = (
    "The agent failed at a limit of calls or tokens in an episode of %s, which is scored as "
    "unfinished. The metrics env/end/REASON count such episodes.\n%s"
)
_CALL_ERROR = (
    "A tool call went wrong in an episode of %s. The metric env/errors counts such calls, and the "
    "model was told:\n%.500s"
)


class ProblemLog:
    def __init__(self) -> None:
        self._given: dict[str, set[str]] = {}  # by message, the kinds that it was given for

    def report(self, rollout: Rollout, may_be_empty: bool) -> None:
        """Warn of new kinds of problems. Raises RLHFError if no episode is left."""
        for failed in rollout.failed:
            if not len(rollout) and not may_be_empty:
                raise RLHFError(
                    f"The environment failed in every episode. In that of {failed.origin}:\n"
                    f"{failed.problem}"
                )
            self._warn_once(_FAILED, failed.origin, failed.problem)
        for episode in rollout:
            if episode.problem is not None:
                message = _AT_LIMIT if episode.calls else _CALL_ERROR
                message = _TIMED_OUT if episode.end_reason is EndReason.TIMEOUT else message
                self._warn_once(message, episode.origin, episode.problem)

    def _warn_once(self, message: str, origin: str, problem: str) -> None:
        given = self._given.setdefault(message, set())
        kind = "" if message == _CALL_ERROR else _kind_of(problem)  # the model's slips are endless
        if kind not in given and len(given) < _MOST_KINDS:
            given.add(kind)
            log.warning(message, origin, problem)


def _kind_of(problem: str) -> str:
    """What went wrong and where, without the values that differ between episodes."""
    places = re.findall(r'(?m)^ +File ".*', problem)  # a traceback's
    return places[-1] if places else re.sub(r"(?s), not .*|[\d,]", "", problem)
