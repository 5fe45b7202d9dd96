"""Measure the memory that tensors take on a CPU."""

import itertools

import torch


def peak_bytes(work, ignoring=()):
    """The most that live tensors add at any moment of `work()`, except those of certain sizes."""
    with torch.profiler.profile(profile_memory=True) as profile:
        work()
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    return max(itertools.accumulate(x for x in changes if abs(x) not in ignoring))
