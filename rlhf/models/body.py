"""Run a causal model's body over ragged rows."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from rlhf.batch import Sequences
from rlhf.errors import RLHFError
from rlhf.models.residual import blocks, keep_residual_in_fp32


@dataclass(frozen=True)
class BodyOptions:
    device: torch.device
    fp32_residual: bool = True
    gradient_checkpointing: bool = False


class Body:
    """The part of a model below its head."""

    def __init__(self, module: Any, options: BodyOptions) -> None:
        self.module, self.device, self._options = module, options.device, options
        if options.gradient_checkpointing and not blocks(module):
            raise RLHFError(
                f"model.gradient_checkpointing: {module.config.model_type} doesn't support it."
            )

    def calibrate(self) -> None:
        dtype = next(self.module.parameters()).dtype
        if self._options.fp32_residual and dtype != torch.float32:
            keep_residual_in_fp32(self.module, dtype)
        if self._options.gradient_checkpointing:
            # transformers' own switch works only in training mode, which would bring dropout.
            for block in blocks(self.module):
                block.forward = partial(_recomputed, block.forward)

    def hidden(self, sequences: Sequences, at: Tensor) -> Tensor:
        """[len(at), H] the last hidden states of the tokens `sequences.ids[at]`.

        Rows are padded on the right, where no real token of a causal model can see it. So there is
        no attention mask, and positions are those that a row has alone.
        """
        columns = torch.arange(max(sequences.sizes))
        grid = sequences.ids[(sequences.starts[:, None] + columns).minimum(sequences.ends[:, None])]
        states = self.module(input_ids=grid.to(self.device), use_cache=False).last_hidden_state
        index = sequences.rows[at] * len(columns) + sequences.positions[at]
        return states.flatten(0, 1).index_select(0, index.to(self.device))


def _recomputed(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    return checkpoint(partial(forward, **kwargs), *args, use_reentrant=False)
