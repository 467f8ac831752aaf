"""Runs a model on several batches at once, which a CPU does faster than one on all its threads."""

from collections.abc import Callable, Generator, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch

Batch = TypeVar("Batch")
Result = TypeVar("Result")


def side_by_side(
    compute: Callable[[Batch], Result], batches: Iterable[Batch], device: str = "cpu"
) -> Generator[Result, None, None]:
    """The results in order. On a CPU, each of torch's threads takes whole batches."""
    if device != "cpu":
        yield from map(compute, batches)
        return
    threads = torch.get_num_threads()
    pool = ThreadPoolExecutor(threads, initializer=torch.set_num_threads, initargs=(1,))
    try:
        yield from pool.map(compute, batches)
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(threads)
