"""Prompts in, a Rollout out."""
