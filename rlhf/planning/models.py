"""What a job tells the planner about each of its models."""

from dataclasses import dataclass
from typing import Literal

from rlhf.models.loading.source import Source


@dataclass(frozen=True)
class ModelUse:
    """One model that the job will hold in memory.

    Attributes:
        name: What the job calls it, such as "policy" or "critic".
        source: Its config. No weights are read.
        trained: Whether it has an optimizer. `lora` and `model.top_layers` apply to these models.
        head: "language" for logits over the vocabulary, "score" for a few numbers per token.
        samples: Whether it generates text, and so needs a KV cache.
        is_own_reference: Whether a partly trained policy also serves as the reference model.
            With `model.top_layers` it then keeps frozen copies of its top blocks.
        has_turns: Whether it plays episodes with tools or an environment.
        fp32_attention: Whether it is known to keep its attention in fp32.
    """

    name: str
    source: Source
    trained: bool
    head: Literal["language", "score"]
    samples: bool = False
    is_own_reference: bool = False
    has_turns: bool = False
    fp32_attention: bool = False
