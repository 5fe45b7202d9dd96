"""Keep the frozen linear layers of a model's blocks in 4 bits (NF4; Dettmers et al., 2023).

bitsandbytes has the kernels, but its own `Linear4bit` is not used. On a CPU with avx512_bf16, a
pass in eval mode repacks that layer's weights, after which its gradients are silently wrong. Our
models are always in eval mode.
"""

from collections import Counter
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from rlhf.errors import RLHFError
from rlhf.models.classes import text_body
from rlhf.models.libraries import has_bitsandbytes, import_bitsandbytes
from rlhf.models.loading.source import Source
from rlhf.models.tuning.experts import is_expert_stack
from rlhf.models.tuning.lora import is_plain_linear
from rlhf.models.tuning.parts import blocks_of

BLOCK_SIZE = 64  # the weights that share a scale
BYTES_PER_WEIGHT = 1 / 2 + 4 / BLOCK_SIZE  # its 4 bits, and its share of an fp32 scale


class QuantizedLinear(nn.Module):
    """A frozen linear layer with NF4 weights."""

    def __init__(self, layer: Any, dtype: torch.dtype, device: torch.device) -> None:
        """`layer` is an `nn.Linear` or a `Conv1D`, and `dtype` that of the model's body."""
        super().__init__()
        self._is_transposed, self._dtype = isinstance(layer, Conv1D), dtype
        weight = layer.weight.detach().to(device)
        weight = (weight.T if self._is_transposed else weight).contiguous()
        self.out_features, self.in_features = weight.shape
        codes, state = import_bitsandbytes().functional.quantize_4bit(
            weight, blocksize=BLOCK_SIZE, quant_type="nf4"
        )
        # As frozen parameters, these stay out of checkpoints and of the master weights. The scales
        # are held as integers, so that casting the model to 16 bits leaves them in fp32.
        self.codes = nn.Parameter(codes, requires_grad=False)
        self.scales = nn.Parameter(state.absmax.view(torch.int32), requires_grad=False)
        self.bias = layer.bias
        self.fp32_result = False  # otherwise it computes in the dtype of its input

    @property
    def weight(self) -> Tensor:
        """A dequantized copy, for the few models whose code reads a layer's weight itself."""
        functional = import_bitsandbytes().functional
        weight = functional.dequantize_4bit(self.codes, self._quant_state(self._dtype))
        return weight.T if self._is_transposed else weight

    def forward(self, x: Tensor) -> Tensor:
        dtype = torch.float32 if self.fp32_result else x.dtype
        bias = None if self.bias is None else self.bias.to(dtype)
        rows = x.reshape(-1, self.in_features).to(dtype)
        matmul = import_bitsandbytes().matmul_4bit
        result = matmul(rows, self.codes, self._quant_state(dtype), bias=bias)
        return result.view(*x.shape[:-1], self.out_features)

    def _quant_state(self, dtype: torch.dtype) -> Any:
        return import_bitsandbytes().functional.QuantState(
            self.scales.view(torch.float32),
            torch.Size([self.out_features, self.in_features]),
            blocksize=BLOCK_SIZE,
            quant_type="nf4",
            dtype=dtype,
        )


def quantize(module: Any, dtype: torch.dtype, device: torch.device) -> None:
    """Replace the `layers_to_quantize`. Only one at a time is on `device` before it is rounded."""
    for name in layers_to_quantize(module):
        module.set_submodule(name, QuantizedLinear(module.get_submodule(name), dtype, device))


def layers_to_quantize(module: Any) -> list[str]:
    """The names of the frozen linear layers in the blocks of a model that has its adapters."""
    inside = {part for block in blocks_of(text_body(module)) for part in block.modules()}
    uses = Counter(x for _, x in module.named_parameters(remove_duplicate=False))
    return [
        name
        for name, part in module.named_modules()
        if part in inside
        and is_plain_linear(part)
        and not part.weight.requires_grad
        and uses[part.weight] == 1  # a weight that layers share would be stored for each
    ]


def why_not_quantizable(skeleton: Any, source: Source) -> str | None:
    """What rules `model.quantize` out for this model, if anything does. It needs no weights."""
    if source.quantization:
        return f"{source} is quantized already, by {source.quantization}."
    for part in skeleton.modules():
        if any(is_expert_stack(part, weight) for weight in part.parameters(recurse=False)):
            return (
                f"most weights of {source} are stacked experts, and only linear layers can be "
                "quantized. Shard them with deepspeed=zero3 instead."
            )
    return None


def require_bitsandbytes() -> None:
    if not has_bitsandbytes():
        raise RLHFError("model.quantize needs bitsandbytes: pip install bitsandbytes")
