"""Losses, advantages and controllers: tensors and floats in, fp32 out, never a config."""
