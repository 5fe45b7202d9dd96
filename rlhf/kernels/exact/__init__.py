"""`numerics.exact`: forward passes in which a token's results are the same bits in any batch."""

from rlhf.errors import RLHFError


class NotExactError(RLHFError):
    """This model or this device cannot give the same bits in every batch."""

    def __init__(self, reason: str) -> None:
        super().__init__(f"numerics.exact=true cannot be kept: {reason}. Set numerics.exact=false.")
        self.reason = reason
