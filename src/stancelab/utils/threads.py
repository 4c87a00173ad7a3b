"""A parallel map for functions that release the GIL."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from stancelab.utils.runtime import get_cpu_count

Item = TypeVar("Item")
Result = TypeVar("Result")


def map_on_cores(function: Callable[[Item], Result], items: Sequence[Item]) -> Iterator[Result]:
    """Yield `function(item)` for each of `items` in order, computed in one thread for each core."""
    if min(len(items), get_cpu_count()) <= 1:
        # A new thread would allocate its own malloc arena.
        yield from map(function, items)
        return
    executor = ThreadPoolExecutor(get_cpu_count())
    try:
        yield from executor.map(function, items)
    finally:
        executor.shutdown(cancel_futures=True)
