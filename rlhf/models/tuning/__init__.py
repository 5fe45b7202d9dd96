"""Train part of a model, and keep the rest frozen."""
