"""Layers that carry a state of fixed size from token to token, in plain torch."""
