"""Settings: typed schemas, and Hydra at the edge to fill them."""

from rlhf.config.load import load_config

__all__ = ["load_config"]
