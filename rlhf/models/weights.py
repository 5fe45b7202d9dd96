"""Read and change a model's weights, whether or not ZeRO-3 has sharded them."""

from contextlib import AbstractContextManager

from torch import nn

from rlhf.libraries import import_peft


def gathered(*parameters: nn.Parameter) -> AbstractContextManager[None]:
    """Inside this context the `parameters` are whole, and changes to them last. Collective."""
    gather = import_peft().utils.integrations.gather_params_ctx
    return gather(list(dict.fromkeys(parameters)), modifier_rank=0)
