"""Sequences packed into the tensors that a network takes."""

from typing import NamedTuple

import numpy as np
import torch

from thmm_ext.inference.batch import FloatArray, IndexArray


class Minibatch(NamedTuple):
    """Sequences joined end to end with rows of padding between them, and their segments likewise."""

    frames: torch.Tensor  # (rows, features)
    mask: torch.Tensor  # (rows, 1): 0 at padding
    rows: torch.Tensor  # (frames,): the row of each frame
    segments: torch.Tensor  # (rows,): each row's segment, or the last one, which is always padding
    targets: torch.Tensor  # (rows,): label * n_states + state, or -1
    segment_mask: torch.Tensor  # (segments, 1): 0 at padding


def pack(
    frames: FloatArray, lengths: IndexArray, owners: IndexArray, targets: IndexArray, gap: int
) -> Minibatch:
    """Put `gap` rows between sequences. `owners` is (frames,): each frame's segment, or -1."""
    sequence = np.repeat(np.arange(len(lengths)), lengths)
    rows, inside = np.arange(len(frames)) + gap * sequence, owners >= 0
    begins = inside & ((np.diff(owners, prepend=-1) != 0) | (np.diff(sequence, prepend=-1) != 0))
    segments = (begins.cumsum() - 1 + sequence)[inside]
    # Kernels are compiled for each shape, so sizes are rounded up.
    n_rows, n_segments = (rows[-1] // 64 + 1) * 64, ((segments.max(initial=0) + 1) // 16 + 1) * 16
    padded = np.zeros((n_rows, frames.shape[1]), np.float32)
    mask, segment_mask = np.zeros((n_rows, 1), np.float32), np.zeros((n_segments, 1), np.float32)
    segment_of, target_of = np.full(n_rows, n_segments - 1), np.full(n_rows, -1)
    padded[rows], mask[rows], target_of[rows] = frames, 1, targets
    segment_mask[segments], segment_of[rows[inside]] = 1, segments
    return Minibatch(*map(torch.from_numpy, (padded, mask, rows, segment_of, target_of, segment_mask)))
