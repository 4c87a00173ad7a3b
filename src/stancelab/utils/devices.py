"""Selection of torch devices, and control of torch's threads and random state."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

import torch

from stancelab.errors import StanceError
from stancelab.utils.runtime import GLOBAL_STATE_LOCK
from stancelab.utils.threads import map_on_cores

Item = TypeVar("Item")
Result = TypeVar("Result")


def resolve_device(name: str) -> torch.device:
    """Return the device for "cpu", "cuda" or "mps", or for "gpu" whichever of the last two is available."""
    if name == "cpu":
        return torch.device("cpu")
    if name not in ("gpu", "cuda", "mps"):
        raise StanceError(f"Unknown device {name!r}. Choices: cpu, gpu.")
    if name != "mps" and torch.cuda.is_available():
        return torch.device("cuda")
    if name != "cuda" and torch.backends.mps.is_available():
        return torch.device("mps")
    raise StanceError(
        f"PyTorch found no NVIDIA or Apple GPU for the device {name!r}. Use the CPU, "
        f"or install a CUDA build of PyTorch."
    )


@contextmanager
def use_single_thread() -> Iterator[None]:
    """Limit torch to one thread in the block, so that results are bit-identical on any number of cores."""
    previous_thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(previous_thread_count)


@contextmanager
def seed_torch(seed: int, device: str = "cpu") -> Iterator[None]:
    """Seed torch's generators and use one thread in the block, and restore the previous random state afterwards.

    The generators are global, so the block holds `GLOBAL_STATE_LOCK`.
    """
    with GLOBAL_STATE_LOCK, use_single_thread(), torch.random.fork_rng(devices=[0] if device == "cuda" else []):
        if device == "cpu":
            torch.default_generator.manual_seed(seed)
        else:
            torch.manual_seed(seed)
        yield


def map_in_threads(function: Callable[[Item], Result], items: Sequence[Item], device: torch.device) -> Iterator[Result]:
    """Yield `function(item)` for each of `items` in order, in inference mode.

    On a CPU each core processes one item at a time, which is faster than intra-op parallelism within each item.
    """

    def run_inference(item: Item) -> Result:
        torch.set_num_threads(1)
        with torch.inference_mode():
            return function(item)

    map_items = map_on_cores if device.type == "cpu" else map
    with use_single_thread():
        yield from map_items(run_inference, items)
