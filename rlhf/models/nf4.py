"""A frozen linear layer in 4 bits (NF4; Dettmers et al., 2023).

bitsandbytes has the kernels, but its own `Linear4bit` is not used. On a CPU with avx512_bf16, a
pass in eval mode repacks that layer's weights, after which its gradients are silently wrong. Our
models are always in eval mode.
"""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from rlhf.libraries import import_bitsandbytes

# In the config of a model whose weights are NF4 values plus an adapter's update.
MERGED_FROM_NF4 = "merged_from_nf4"
BLOCK_SIZE = 64  # the weights that share a scale
BYTES_PER_WEIGHT = 1 / 2 + 4 / BLOCK_SIZE  # its 4 bits, and its share of an fp32 scale

Factors = tuple[Tensor, Tensor]  # LoRA's: down [1, rank, inputs] and up [1, outputs, rank]


class QuantizedLinear(nn.Module):
    """A frozen linear layer with NF4 weights."""

    def __init__(
        self, layer: Any, dtype: torch.dtype, device: torch.device, factors: Factors | None = None
    ) -> None:
        """`layer` is an `nn.Linear` or a `Conv1D`, and `dtype` that of the model's body.

        `factors` are those of an adapter that was merged into `layer`. Their update is kept apart,
        since rounding would erase it.
        """
        super().__init__()
        self._is_transposed, self._dtype = isinstance(layer, Conv1D), dtype
        weight = layer.weight.detach().to(device)
        weight = (weight.T if self._is_transposed else weight).contiguous()
        self.factors = nn.ParameterList(x[0].to(device, copy=True) for x in factors or ())
        self.factors.requires_grad_(False)
        if self.factors:
            weight = weight.float() - self.factors[1] @ self.factors[0]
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
        if self.factors:
            weight = weight + (self.factors[1] @ self.factors[0]).to(weight.dtype)
        return weight.T if self._is_transposed else weight

    def forward(self, x: Tensor) -> Tensor:
        dtype = torch.float32 if self.fp32_result else x.dtype
        bias = None if self.bias is None else self.bias.to(dtype)
        rows = x.reshape(-1, self.in_features).to(dtype)
        matmul = import_bitsandbytes().matmul_4bit
        result = matmul(rows, self.codes, self._quant_state(dtype), bias=bias)
        if self.factors:
            down, up = (factor.to(dtype) for factor in self.factors)
            result = result + rows @ down.T @ up.T
        return result.view(*x.shape[:-1], self.out_features)

    def _quant_state(self, dtype: torch.dtype) -> Any:
        return import_bitsandbytes().functional.QuantState(
            self.scales.view(torch.float32),
            torch.Size([self.out_features, self.in_features]),
            blocksize=BLOCK_SIZE,
            quant_type="nf4",
            dtype=dtype,
        )


def rounded_weight(layer: Any, factors: Factors | None = None) -> Tensor:
    """The weight that `layer` has as a `QuantizedLinear`, in fp32 on the CPU."""
    return QuantizedLinear(layer, torch.float32, torch.device("cpu"), factors).weight.detach()
