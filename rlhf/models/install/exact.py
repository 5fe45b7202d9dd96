"""Have a packed model's own code call exact functions, and test that it decodes as it trains."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from rlhf.batch import Sequences
from rlhf.kernels.backend import AttentionSpec, Backend, BlockTables, Recurrence
from rlhf.kernels.exact import NotExactError
from rlhf.kernels.exact.audit import audit
from rlhf.kernels.recurrent.segments import Segments
from rlhf.models.install.changes import Changes
from rlhf.models.install.layers import in_mode
from rlhf.models.install.probe import probe_rows
from rlhf.models.packing import PackedLayout, run_layout
from rlhf.models.positions import longest_short_row
from rlhf.precision.dtypes import to_device


def make_exact(body: Any, backend: Any, changes: Changes) -> None:
    """`backend` is an exact one, which the model's layers already use.

    Raises:
        NotExactError: If the model cannot be exact.
    """
    if math.isfinite(longest_short_row(body.config)):
        raise NotExactError("this model's position encoding depends on a row's length")
    probe, mode = probe_rows(body), backend.function_mode()
    for module in audit(body, backend, partial(run_layout, body, PackedLayout(probe, backend))):
        changes.set(module, "forward", partial(in_mode, mode, module.forward))
    if not _decodes_as_it_trains(body, probe, backend):
        raise NotExactError("a token came out differently by itself than it did in a batch")


def _decodes_as_it_trains(body: nn.Module, probe: Sequences, backend: Backend) -> bool:
    """Compare the probe's last token in a pass over all rows with a decode step for it alone."""
    alone = _LastToken(probe, backend)
    whole = PackedLayout(probe, backend, alone.remember, on_inputs=alone.remember_state)
    expected = run_layout(body, whole)[int(whole.packed_index[-1])]
    return torch.equal(run_layout(body, alone)[0], expected)


class _LastToken:
    """The `AttentionLayout` of a decode step for the last token of `probe`, with one block."""

    def __init__(self, probe: Sequences, backend: Backend) -> None:
        self._length, self._backend, device = probe.sizes[-1], backend, backend.device
        self.ids, self.positions = (to_device(x[-1:], device) for x in (probe.ids, probe.positions))
        block = torch.zeros((1, 1), dtype=torch.long, device=device)
        self._tables = BlockTables(block, self.positions + 1, self._length)
        self._earlier: dict[nn.Module, list[Tensor]] = {}
        self._states: dict[nn.Module, Tensor] = {}

    def remember(self, layer: nn.Module, k: Tensor, v: Tensor, _: AttentionSpec) -> None:
        self._earlier[layer] = [x[None, -self._length :].clone() for x in (k, v)]

    def remember_state(
        self, layer: nn.Module, spec: Recurrence, inputs: tuple[Tensor, ...]
    ) -> None:
        earlier = tuple(x[-self._length : -1] for x in inputs)
        row = Segments([self._length - 1], self._backend.device)
        self._states[layer] = self._backend.scan(spec, earlier, row)[1]

    def recur(self, layer: nn.Module, spec: Recurrence, *inputs: Tensor) -> Tensor:
        return self._backend.step(spec, inputs, self._states[layer], self._tables.blocks[0])

    def attend(
        self, layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, spec: AttentionSpec
    ) -> Tensor:
        return self._backend.decode_attention(q, k, v, self._earlier[layer], self._tables, spec)
