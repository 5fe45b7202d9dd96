"""Short stand-ins for the parts of a long conversation that lie before and after a turn.

Finding where a turn starts takes a rendering of all that comes before it. For every turn, that
would cost the square of the conversation's length. But what a template prints around a turn seldom
depends on more than the conversation's opening and the turn's neighbours. So the rest is left out,
and a few turns are also tried in full, to see that it makes no difference.
"""

from collections.abc import Hashable, Sequence
from itertools import accumulate, pairwise

from rlhf.batch import Messages
from rlhf.chat.messages import reasoning_keys
from rlhf.chat.pieces import MarkedConversation

SHORT = 16  # messages. Up to this many, nothing is left out.


class Excerpts:
    """The excerpts of one conversation.

    Each cut runs from one assistant's turn to another, so roles still alternate, and a call keeps
    its results.
    """

    def __init__(self, marked: MarkedConversation) -> None:
        self._messages = messages = marked.messages
        self._control_words = marked.control_words
        answers = [turn for turn, message in enumerate(messages) if message["role"] == "assistant"]
        if len(messages) <= SHORT:
            answers = []
        self._first = answers[0] if answers else 0
        self._previous = {later: earlier for earlier, later in pairwise(answers)}
        self._next = dict(pairwise(answers))
        # For each message: the latest so far that may hold a switch, such as /no_think.
        has_switch = (
            turn if words and messages[turn]["role"] != "assistant" else 0
            for turn, words in enumerate(marked.control_words)
        )
        self._last_switch = list(accumulate(has_switch, max))

    def left_out(self, turn: int) -> range:
        """The messages that `before` leaves out."""
        return range(self._first, self._previous.get(turn, self._first))

    def before(self, turn: int) -> Messages:
        """The opening, and the messages from the assistant's previous turn up to this one."""
        gap = self.left_out(turn) or range(0)
        return self._messages[: gap.start] + self._messages[gap.stop : turn]

    def after(self, turn: int) -> Messages:
        """The messages after this turn, up to and including the assistant's next."""
        return self._messages[turn + 1 : self._next.get(turn, len(self._messages)) + 1]

    def to_try_in_full(self, turns: Sequence[int]) -> list[int]:
        """Of each kind of turn, the first and the last. Empty if nothing is left out."""
        by_kind: dict[Hashable, list[int]] = {}
        for turn in turns if self._next else ():
            by_kind.setdefault(self._kind(turn), []).append(turn)
        return sorted({alike[end] for alike in by_kind.values() for end in (0, -1)})

    def _kind(self, turn: int) -> Hashable:
        """All that a template is likely to go by when it prints the start and the end of a turn."""
        message, switch = self._messages[turn], self._last_switch[turn]
        neighbours = self._messages[max(turn - 1, 0) : turn + 2]
        return (
            tuple(x["role"] for x in neighbours),
            ("tool_calls" in message, bool(reasoning_keys(message)), bool(message["content"])),
            self._control_words[turn],
            (self._control_words[switch], switch in self.left_out(turn)),
        )
