"""The learning rate as a pure function of the step, so that it has no state to save."""

import math


def lr_factor(step: int, total: int, shape: str, warmup: int, floor: float) -> float:
    """The share of the peak rate at `step`, counted from 1. No step gets a rate of 0."""
    if step <= warmup:
        return step / warmup
    progress = (step - 1 - warmup) / (total - warmup)
    decay = {
        "constant": 1.0,
        "linear": 1 - progress,
        "cosine": (1 + math.cos(math.pi * progress)) / 2,
    }[shape]
    return floor + (1 - floor) * decay
