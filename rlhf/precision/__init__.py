"""Masked statistics and the value loss, safe for 16-bit input. They need only torch.

Results are fp32, or fp64 for fp64 input. A mask selects: what lies outside it, NaN included,
reaches neither a result nor a gradient. `True`, or any non-zero number, means "counts".
"""

from rlhf.precision.statistics import (
    Stats,
    masked_max,
    masked_mean,
    masked_min,
    masked_stats,
    masked_var,
    masked_whiten,
)
from rlhf.precision.value import value_loss

__all__ = [
    "Stats",
    "masked_max",
    "masked_mean",
    "masked_min",
    "masked_stats",
    "masked_var",
    "masked_whiten",
    "value_loss",
]
