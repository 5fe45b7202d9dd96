"""Each row's prompt with another row's response. KTO estimates its reference point on these."""

from collections.abc import Iterable, Sequence

import numpy as np

from rlhf.batch import Sequences
from rlhf.data.examples import Examples
from rlhf.images.table import whole_images

_MOST_SHIFTS = 256  # trying all would take quadratic time on a large held-out set


class Mismatched:
    """A row's partner is another row of its batch, and stays the same for the whole run.

    If a batch has only one prompt, as a lone last row does, its partners come from outside it.

    Attributes:
        partners: For each example, the one whose response it gets.
    """

    def __init__(self, examples: Examples, batches: Iterable[Sequence[int]], limit: int) -> None:
        """`batches` together hold every example once. A sequence is cut off at `limit` tokens."""
        self._examples, self._limit = examples, limit
        self.partners, prompts = np.arange(len(examples)), examples.prompt_hashes
        for rows in map(np.asarray, batches):
            self.partners[rows] = np.roll(rows, _shift(prompts[rows]))
            if (prompts[rows] == prompts[rows[0]]).all():
                nearby = (rows[0] + np.arange(1, _MOST_SHIFTS)) % len(examples)
                others = nearby[prompts[nearby] != prompts[rows[0]]]
                if len(others) or len(rows) == 1:
                    self.partners[rows] = np.resize(others if len(others) else nearby, len(rows))

    def sequences(self, rows: Sequence[int]) -> Sequences:
        """The prompts of these B examples, each followed by its partner's response."""
        own = self._examples.sequences(rows)
        others = self._examples.sequences(self.partners[list(rows)].tolist())
        ids, masks = [], []
        for (prompt, _, _), (_, response, mask) in zip(_parts(own), _parts(others), strict=True):
            end = whole_images(prompt + response, self._limit)
            ids.append((prompt + response)[:end])
            masks.append(([False] * len(prompt) + mask)[:end])
        return Sequences.of(ids, masks, own.origins)


def _shift(prompts: np.ndarray) -> int:
    """How far back a row's partner is: more than 1 if neighbours share a prompt, as pairs do."""
    clashes = {}
    for shift in range(1, min(len(prompts), _MOST_SHIFTS)):
        clashes[shift] = np.count_nonzero(prompts == np.roll(prompts, shift))
        if not clashes[shift]:
            break
    return min(clashes, key=clashes.__getitem__, default=0)


def _parts(sequences: Sequences) -> Iterable[tuple[list[int], list[int], list[bool]]]:
    """Each row's prompt, all that follows it, and which of those tokens are trained on."""
    masks = sequences.response_mask.split(sequences.sizes)
    for ids, mask in zip(sequences.tolist(), (x.tolist() for x in masks), strict=True):
        start = mask.index(True)
        yield ids[:start], ids[start:], mask[start:]
