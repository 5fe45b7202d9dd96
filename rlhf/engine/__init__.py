"""Ranks, ZeRO and optimizer steps. The only package that imports DeepSpeed.

Every rank holds the whole batch, which is only ids and a few numbers a token. An engine deals the
rows out and gathers the results, so the code above reads as if there were one process.
"""
