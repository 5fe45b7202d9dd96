"""Carry the warnings of other ranks to rank 0, which alone prints them.

They travel with the next `Ranks.gather`, so they cost no collective of their own. By then rank 0
has logged whatever all ranks log, and it leaves out the copies.
"""

import logging
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from rlhf.errors import RLHFError
from rlhf.redaction import redact

log = logging.getLogger(__name__)

Message = tuple[int, str]  # the log level and the text


class Relay(logging.Handler):
    """Collects this rank's warnings, and its messages that say that a fallback is slower."""

    def __init__(self, rank: int) -> None:
        super().__init__()
        self._rank = rank
        self._unsent: deque[Message] = deque()  # any thread may log
        self._shown: set[str] = set()  # on rank 0

    def emit(self, record: logging.LogRecord) -> None:
        text = record.getMessage()
        if record.levelno == logging.WARNING or (
            record.levelno == logging.INFO and "slower" in text
        ):
            if self._rank == 0:
                self._shown.add(text)
            else:
                self._unsent.append((record.levelno, text))

    def take_unsent(self) -> list[Message]:
        return [self._unsent.popleft() for _ in range(len(self._unsent))]

    def show(self, messages_by_rank: Sequence[list[Message]]) -> None:
        """On rank 0, log each message that is new to this job, with the ranks that sent it."""
        if self._rank != 0:
            return
        senders: dict[Message, list[str]] = {}
        for rank, messages in enumerate(messages_by_rank):
            for message in dict.fromkeys(messages):
                senders.setdefault(message, []).append(str(rank))
        for (level, text), ranks in senders.items():
            if text not in self._shown:
                self._shown.add(text)
                log.log(level, "On rank%s %s: %s", "s" * (len(ranks) > 1), ", ".join(ranks), text)

    @contextmanager
    def collecting(self) -> Iterator[None]:
        """Listen to the package's logger for the length of a job."""
        logger = logging.getLogger("rlhf")
        logger.addHandler(self)
        try:
            yield
        except Exception as error:
            if not isinstance(error, RLHFError):  # this rank ends alone, and gathers no more
                for _, text in self.take_unsent():
                    error.add_note(f"Before this, on rank {self._rank}: {redact(text)}")
            raise
        finally:
            logger.removeHandler(self)
            self._unsent.clear()
            self._shown.clear()
