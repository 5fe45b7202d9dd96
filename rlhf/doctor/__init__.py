"""Checks of a model and of this machine, to run before training."""
