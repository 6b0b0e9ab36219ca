"""The choice among the compiled variants of a kernel."""

from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch

VECTOR_BYTES = {"baseline": 16, "avx2": 32, "avx512": 64}


@cache
def instruction_sets() -> tuple[str, ...]:
    """The builds that this machine can run, narrowest first. ATEN_CPU_CAPABILITY lowers the last."""
    names = list(VECTOR_BYTES)
    best = torch.backends.cpu.get_cpu_capability().lower()
    usable = names[: names.index(best) + 1] if best in names else names[:1]
    return tuple(n for n in usable if n == "baseline" or find_spec(f"thmm_ext._kernels.scan_{n}_float32"))


@cache
def kernel(source: str, dtype: np.dtype | type = np.float64, width: int = 64) -> Any:
    """The build of `source` for rows of `width` numbers: a vector much wider than a row only adds latency.

    A source that is not vectorised has the one build that `width=1` gives.
    """
    dtype = np.dtype(dtype)
    usable = instruction_sets()
    if (
        width > 1 and "avx2" in usable
    ):  # its fused multiply-add is worth more than the baseline's short vectors
        usable = usable[usable.index("avx2") :]
    build = next((name for name in usable if VECTOR_BYTES[name] >= width * dtype.itemsize), usable[-1])
    return import_module(f"thmm_ext._kernels.{source}_{build}_{dtype.name}")


def padded(n: int, lanes: int) -> int:
    """`n` rounded up to whole vectors."""
    return -(-n // lanes) * lanes
