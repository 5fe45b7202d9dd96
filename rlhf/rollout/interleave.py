"""Play many episodes at once on one sampler, so that none waits for another's environment."""

import queue
from collections.abc import Callable, Generator, Hashable, Mapping
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, TypeVar

from rlhf.episodes import Episode, FailedEpisode
from rlhf.rollout.play import Wait, all_awaited
from rlhf.sampler.interface import Request, Sampler

_T = TypeVar("_T")
Playing = Generator[Wait, Any, _T]
# Takes an episode's id and the episode, as soon as that has ended.
OnEnd = Callable[[int, Episode | FailedEpisode], None]


def play_all(
    plays: Mapping[int, Playing[_T]],
    sampler: Sampler,
    when_idle: Callable[[], float | None],
    on_end: OnEnd | None = None,
) -> list[_T]:
    """Run each play to its end, and return the results in the order of `plays`.

    `plays` are by the id of their requests. `when_idle` is called while each of them is waiting for
    its environment. It returns the seconds until it is to be called again, or None for no limit.
    A play that returns None has only paused its episode, whose cache the sampler then keeps.
    """
    results: dict[int, _T] = {}
    answered: queue.SimpleQueue[tuple[int, Future[Any]]] = queue.SimpleQueue()
    under_way: set[Hashable] = set()  # futures, and the keys of requests

    def resume(index: int, value: Any = None, error: BaseException | None = None) -> None:
        try:
            wait = plays[index].throw(error) if error else plays[index].send(value)
        except StopIteration as end:
            results[index] = end.value
            if end.value is not None:
                sampler.release(index)
            if on_end:
                on_end(index, end.value)
            return
        for awaited in all_awaited(wait):
            if isinstance(awaited, Request) and awaited.key not in under_way:
                under_way.add(awaited.key)
                sampler.add(awaited)
            elif isinstance(awaited, Future) and awaited not in under_way:
                under_way.add(awaited)
                awaited.add_done_callback(lambda future: answered.put((index, future)))

    def take_answers(timeout: float | None) -> None:
        """Wait that long for the first answer, and then take all that are there."""
        with suppress(queue.Empty):
            while True:
                index, future = answered.get(timeout=timeout)
                error, timeout = future.exception(), 0
                under_way.remove(future)
                if index not in results:  # one that has paused will name the future again
                    resume(index, None if error else future.result(), error)

    try:
        for index in plays:
            resume(index)
        while len(results) < len(plays):
            take_answers(0 if sampler.has_requests else when_idle())
            if sampler.has_requests:
                for completion in sampler.step():
                    under_way.remove(completion.request.key)
                    resume(completion.request.id, completion)
    finally:
        for play in plays.values():
            play.close()
    return [results[index] for index in plays]
