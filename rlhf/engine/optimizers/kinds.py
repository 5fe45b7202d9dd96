"""The class of each `optimizer.kind`."""

from rlhf.engine.optimizers.adamw import GatedAdamW
from rlhf.engine.optimizers.eight_bit import EightBitAdamW
from rlhf.engine.optimizers.muon import Muon

OPTIMIZERS: dict[str, type[GatedAdamW]] = {
    "adamw": GatedAdamW,
    "adamw_8bit": EightBitAdamW,
    "muon": Muon,
}
