"""The fp16 loss scale."""

from dataclasses import dataclass

# Far below 1, because a critic that starts far from its returns has gradients above fp16's range.
SMALLEST = 2.0**-10
LARGEST = 2.0**24
GROWTH_INTERVAL = 200


@dataclass
class LossScale:
    """The factor that lifts small gradients into fp16's range (Micikevicius et al., 2018)."""

    value: float
    clean_steps: int = 0

    def lower(self) -> bool:
        """React to an overflow. False when there is no lower scale to try."""
        if self.value <= SMALLEST:
            return False
        # Each try costs a backward pass, so come down faster than the scale goes up.
        self.value, self.clean_steps = max(self.value / 4, SMALLEST), 0
        return True

    def count_clean_step(self) -> None:
        self.clean_steps += 1
        if self.clean_steps == GROWTH_INTERVAL:
            self.value, self.clean_steps = min(self.value * 2, LARGEST), 0
