"""On a CPU, replay the body's part of a decode step. With few rows, much of it is Python."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from rlhf.cpu_kernels.recording import Recording, record
from rlhf.errors import first_line, is_out_of_memory
from rlhf.models.body import Body
from rlhf.models.packing import run_layout
from rlhf.precision.products import prefers_compiled
from rlhf.sampler.cache import SCRATCH_BLOCK, DecodeLayout, PagedCache

# With more rows, the products take nearly all the time, and a recording would keep much memory.
_MOST_ROWS = 32
_MOST_BYTES = 2**28  # of all recordings together
# A recording has fixed shapes, so they are rounded up. Padding rows stay in the scratch block.
_ROW_STEP, _BLOCK_STEP = 8, 256
# A step that is recorded takes longer, so a shape first has to come up this many times.
_STEPS_BEFORE_RECORDING = 4

_Shape = tuple[int, int]  # of the block tables


@dataclass(frozen=True)
class _Recorded:
    inputs: tuple[Tensor, Tensor, Tensor]
    hidden: Tensor
    recording: Recording


class Replays:
    """They are valid for as long as the cache and the weights stay at their addresses."""

    def __init__(self, body: Body, cache: PagedCache) -> None:
        self._body, self._cache = body, cache
        self._recorded: dict[_Shape, _Recorded] = {}
        self._steps: Counter[_Shape] = Counter()

    def hidden(self, ids: Tensor, positions: Tensor, blocks: Tensor) -> Tensor:
        """[B, H] for the arguments of a `DecodeLayout`. The next call may overwrite the result."""
        rows, width = blocks.shape
        shape = (rows + -rows % _ROW_STEP, width + -width % _BLOCK_STEP)
        self._steps[shape] += 1
        known = self._recorded.get(shape)
        is_worthwhile = rows <= _MOST_ROWS and self._steps[shape] > _STEPS_BEFORE_RECORDING
        if not is_worthwhile or (known and known.recording.problem):
            return _step(self._body, self._cache, ids, positions, blocks)()
        inputs = known.inputs if known else _padding(shape, ids)
        inputs[0].zero_()[:rows] = ids
        inputs[1].zero_()[:rows] = positions
        inputs[2].fill_(SCRATCH_BLOCK)[:rows, :width] = blocks
        if known:
            known.recording.replay()
        else:
            room = _MOST_BYTES - sum(x.recording.bytes for x in self._recorded.values())
            known = _Recorded(inputs, *record(_step(self._body, self._cache, *inputs), room))
            self._recorded[shape] = known
        return known.hidden[:rows]

    def forget(self) -> None:
        self._recorded.clear()


@torch.no_grad()
def why_replays_fail(body: Body) -> str | None:
    """None if a step that was recorded for some tokens gives the right bits for others."""
    if body.is_exact and not prefers_compiled(next(body.module.parameters())):
        return "oneDNN's exact products set the number of threads, which a recording can't see"
    ids = body.probe().ids[:6].view(3, 2)
    cache, blocks = PagedCache(2, 4), torch.tensor([[3, 1], [0, 2]])
    inputs = (ids[0].clone(), torch.zeros(2, dtype=torch.long), blocks)
    step = _step(body, cache, *inputs)
    step()  # makes the cache's tensors
    try:
        hidden, recording = record(step, _MOST_BYTES)
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise
        return f"recording a step failed ({first_line(error)})"
    if recording.problem:
        return recording.problem
    for tokens in ids[1:]:
        inputs[0].copy_(tokens)
        inputs[1].add_(1)
        recording.replay()
        if not torch.allclose(hidden, step(), rtol=0, atol=0, equal_nan=True):
            return "a replay gave other results"
    return None


def _step(body: Body, cache: PagedCache, *inputs: Tensor) -> Callable[[], Tensor]:
    return lambda: run_layout(body.module, DecodeLayout(cache, *inputs))


@torch.inference_mode(False)  # these are changed in place, also outside inference mode
def _padding(shape: _Shape, like: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return like.new_zeros(shape[0]), like.new_zeros(shape[0]), like.new_zeros(shape)
