"""What a job tells the planner about each of its models."""

from dataclasses import KW_ONLY, dataclass
from typing import Literal

from rlhf.config.sections import OptimizerConfig
from rlhf.models.loading.source import Source


@dataclass(frozen=True, eq=False)
class ModelUse:
    """One model that the job will hold in memory.

    Attributes:
        name: What messages and checkpoints call it, such as "policy" or "critic".
        head: "language" for logits over the vocabulary, "score" for a few numbers per token.
        optimizer: None for a frozen model. `lora` and `model.top_layers` apply to the others.
        samples: Whether it generates text, and so needs a KV cache.
        is_own_reference: Whether a partly trained policy also serves as the reference model.
            With `model.top_layers` it then keeps frozen copies of its top blocks.
        has_turns: Whether it plays episodes with tools, an environment or an agent.
        fp32_attention: Whether it is known to keep its attention in fp32.
    """

    name: str
    source: Source
    head: Literal["language", "score"]
    _: KW_ONLY
    optimizer: OptimizerConfig | None = None
    samples: bool = False
    is_own_reference: bool = False
    has_turns: bool = False
    fp32_attention: bool = False

    @property
    def trained(self) -> bool:
        return self.optimizer is not None
