"""Keeping torch to one thread for each task, so that results do not depend on the thread count."""

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from thmm_ext.inference.batch import FloatArray
from thmm_ext.inference.threads import in_parallel

Map = Callable[[Any, Any], Iterable[Any]]

_lock = threading.Lock()
_limited: dict[int, int] = {}  # the threads inside `one_thread`, and the count that they will restore


@contextmanager
def plain_modes() -> Iterator[None]:
    """Leave the caller's `autocast` and `inference_mode`, under which these float32 networks cannot run or train."""
    gradients = torch.is_grad_enabled()  # which leaving inference mode would turn on
    with torch.inference_mode(False), torch.set_grad_enabled(gradients), torch.autocast("cpu", enabled=False):
        yield


@contextmanager
def one_thread() -> Iterator[None]:
    """Run torch's operations on the calling thread alone, in `plain_modes`.

    Its own threads spin while they wait, which made these small networks 50 times slower on a busy machine.
    """
    if (ident := threading.get_ident()) in _limited:
        with plain_modes():
            yield
        return
    with _lock:
        # A new thread starts with the count that any other set last, so only the first to come can be asked.
        _limited[ident] = next(iter(_limited.values()), torch.get_num_threads())
        torch.set_num_threads(1)
    try:
        with plain_modes():
            yield
    finally:
        with _lock:
            torch.set_num_threads(_limited.pop(ident))


@contextmanager
def two_threads() -> Iterator[Map]:
    """A `map` over two threads where there are cores for them. Results do not depend on whether there are."""
    alone = in_parallel() or torch.get_num_threads() < 2
    with one_thread(), ThreadPoolExecutor(1) as helper:
        if alone:
            yield map
            return

        def shared(function: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
            others = [helper.submit(function, item) for item in items[1:]]
            return [function(items[0]), *(other.result() for other in others)]

        helper.submit((limit := ExitStack()).enter_context, one_thread())
        try:
            yield shared
        finally:
            helper.submit(limit.close)


def matmul(left: FloatArray, right: FloatArray) -> FloatArray:
    """A matrix product that wakes none of NumPy's own threads."""
    with one_thread():
        return (torch.from_numpy(left) @ torch.from_numpy(right)).numpy()
