"""The random numbers of users' code follow from the run's seed, whatever the timing.

Many environments, among them all of GEM's, seed the global generators and then draw from them.
Episodes run at the same time, so each would get numbers that depend on the timing of the others.
So the functions of `random` and `numpy.random` are replaced by ones that use the `current`
generators. Where there are none, they use the global ones.
"""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, cached_property, wraps
from typing import Any

import numpy as np
import torch


class Generators:
    """An episode's, or a reward call's. They are made on first use, since most draw nothing."""

    def __init__(self, *key: int) -> None:
        self._key = list(key)

    @cached_property
    def python(self) -> random.Random:
        return random.Random(str(self._key))

    @cached_property
    def numpy(self) -> np.random.RandomState:
        return np.random.RandomState(self._key)


current: ContextVar[Generators | None] = ContextVar("generators", default=None)


@contextmanager
def using(generators: Generators | None) -> Iterator[None]:
    """For this thread, and for the asyncio tasks that it starts meanwhile."""
    token = current.set(generators)
    try:
        yield
    finally:
        current.reset(token)


def seed_from(*key: int) -> int:
    return int(np.random.SeedSequence(key).generate_state(1)[0])


def seed_global_generators(*key: int) -> None:
    """For code that has its process to itself."""
    for set_seed in (random.seed, np.random.seed, torch.manual_seed):
        set_seed(seed_from(*key))


@cache
def redirect_global_functions() -> None:
    """Call it before importing a user's file, which may import those functions by name."""
    # An earlier `from random import choice` holds a method of the global generator. Such methods
    # get their bits from these two.
    global_generator = random.choice.__self__  # type: ignore[attr-defined]
    for name in ("random", "getrandbits"):
        setattr(global_generator, name, _redirected(getattr(random, name), "python", name))
    libraries = [("python", random, random.Random), ("numpy", np.random, np.random.RandomState)]
    for library, module, generator_class in libraries:
        for name in set(module.__all__) & set(dir(generator_class)):
            function: Any = _redirected(getattr(module, name), library, name)
            function.__module__, function.__qualname__ = module.__name__, name  # for pickle
            setattr(module, name, function)


def _redirected(original: Callable[..., Any], library: str, name: str) -> Callable[..., Any]:
    @wraps(original)
    def function(*args: Any, **kwargs: Any) -> Any:
        if generators := current.get():
            return getattr(getattr(generators, library), name)(*args, **kwargs)
        return original(*args, **kwargs)

    return function
