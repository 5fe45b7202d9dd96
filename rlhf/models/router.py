"""The auxiliary loss that keeps a mixture of experts from sending all tokens to a few of them.

It is the load-balancing loss of the Switch Transformer (Fedus et al., 2021): E · Σ f·P over the E
experts, where f is how often an expert is chosen for a token, and P is its mean probability.
transformers pools f and P over a micro-batch, so its result depends on how a step is split. Here
each row has its own, which is what transformers gives for that row alone.
"""

import inspect
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class RouterLoss:
    """`coef` is its weight in the loss, and `top_k` the number of experts that a token uses."""

    coef: float
    top_k: int

    def by_row(
        self,
        router_logits: Sequence[Tensor],
        index: Tensor,
        lengths: Tensor,
        joined: Callable[[Tensor], Tensor] = lambda x: x,
    ) -> Tensor:
        """[B] the loss of each row, without `coef`.

        Args:
            router_logits: For each layer, [positions, E], in whatever layout the model ran.
            index: [T] the position of each real token. Padding is not among them.
            lengths: [B] the tokens in each row, on the CPU.
            joined: Gives all positions' numbers from this rank's, if the rows are split.
        """
        experts = router_logits[0].shape[-1]
        probabilities: Any = 0
        choices: Any = 0
        for logits in router_logits:
            layer = logits.reshape(-1, experts).float().softmax(-1)
            chosen = layer.topk(self.top_k).indices
            probabilities = probabilities + layer
            choices = choices + torch.zeros_like(layer).scatter_(1, chosen, 1.0)

        def row_means(x: Tensor) -> Tensor:
            rows = joined(x).index_select(0, index).split(lengths.tolist())
            return torch.stack([row.mean(0) for row in rows]) / len(router_logits)

        return experts * (row_means(choices) * row_means(probabilities)).sum(1)


def router_loss_of(body: Any, coef: float | None) -> RouterLoss | None:
    """The loss that the config of a model's `body` asks for, or that `coef` sets. Or None.

    As in transformers, a config asks for it with `output_router_logits`.
    """
    config = body.config
    feed_forward = getattr(config, "ffn_config", None)  # DBRX keeps these settings there
    if coef is None and getattr(config, "output_router_logits", False):
        coef = _first(config, "router_aux_loss_coef", "aux_loss_coef")
        coef = coef or _first(feed_forward, "moe_loss_weight")
        # Llama 4 and a few others have these settings, but their code has no such loss.
        if coef and not hasattr(inspect.getmodule(body), "load_balancing_loss_func"):
            log.info(
                "transformers has no auxiliary loss for the routers of %s, so none is added. "
                "model.router_loss_coef adds one.",
                config.model_type,
            )
            return None
    top_k = _first(config, "num_experts_per_tok") or _first(feed_forward, "moe_top_k")
    return RouterLoss(coef, top_k) if coef and top_k else None


def _first(config: Any, *names: str) -> Any:
    return next(filter(None, (getattr(config, name, None) for name in names)), None)
