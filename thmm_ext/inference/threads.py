"""One pool of Python threads over the kernels, which release the GIL.

OpenMP would hang after a fork and clash with torch's own runtime on macOS.
"""

import itertools
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from functools import cache
from typing import Any, TypeVar

import torch

Item = TypeVar("Item")
Result = TypeVar("Result")


class _Local(threading.local):
    interrupted: threading.Event | None = None  # set while this thread works for `parallel_map`


_local = _Local()


@cache
def _pool(size: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(size, thread_name_prefix="thmm")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.cache_clear)


def in_parallel() -> bool:
    """Whether the caller is one of several tasks that run side by side."""
    return _local.interrupted is not None


def stop_if_interrupted() -> None:
    """Let a long task leave when Ctrl-C has reached the thread that started it."""
    if _local.interrupted is not None and _local.interrupted.is_set():
        raise CancelledError


def parallel_map(function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """`function` of each item, in order, on `torch.get_num_threads()` threads. Nested calls run in turn.

    If several items fail, the first one's error is raised, whatever the thread count.
    """
    if len(items) < 2 or in_parallel() or (threads := torch.get_num_threads()) < 2:
        return [function(item) for item in items]

    results: list[Any] = [None] * len(items)
    errors: dict[int, Exception] = {}
    tickets = itertools.count()
    interrupted = threading.Event()

    def work() -> None:
        _local.interrupted = interrupted
        try:
            while not errors and not interrupted.is_set() and (i := next(tickets)) < len(items):
                try:
                    results[i] = function(items[i])
                except Exception as error:
                    errors[i] = error
        finally:
            _local.interrupted = None

    helpers = [_pool(threads - 1).submit(work) for _ in range(min(threads, len(items)) - 1)]
    try:
        work()
        for helper in helpers:
            if not helper.cancel():
                helper.result()
    except BaseException:
        interrupted.set()
        raise
    if errors:
        raise errors[min(errors)]
    return results
