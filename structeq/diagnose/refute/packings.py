"""Other ways to pack sequences, from an example of their offsets or of their lengths."""

from __future__ import annotations

import itertools
import random
from typing import Literal

import torch

Lengths = Literal["other", "one short", "one empty", "with slack"]

_MAX_SEQUENCES = 1 << 12


def _is_a_list_of_counts(example: torch.Tensor) -> bool:
    is_an_index = example.dtype in (torch.int32, torch.int64)
    return is_an_index and example.dim() == 1 and 2 <= len(example) <= _MAX_SEQUENCES and bool((example >= 0).all())


def rises(example: torch.Tensor | None) -> bool:
    """As offsets do, and not one by one as positions do."""
    if example is None or not _is_a_list_of_counts(example):
        return False
    return bool((example.diff() >= 0).all() and (example.diff() > 1).any())


def repacked(example: torch.Tensor, style: Lengths, chance: random.Random) -> torch.Tensor:
    """Offsets keep their first, and lengths their total unless there is to be slack. Any other example is kept."""
    if not _is_a_list_of_counts(example):
        return example
    given, are_offsets = example.tolist(), rises(example)
    first, total = (given[0], given[-1] - given[0]) if are_offsets else (0, sum(given))
    count, special = len(given) - are_offsets, {"one short": [1], "one empty": [0]}.get(style, [])
    if total < count or count <= len(special):
        return example
    total -= chance.randint(0, (total - count + 1) // 2) if style == "with slack" else sum(special)
    cuts = sorted(chance.sample(range(1, total), count - len(special) - 1))
    lengths = [end - start for start, end in itertools.pairwise([0, *cuts, total])] + special
    chance.shuffle(lengths)
    return example.new_tensor(list(itertools.accumulate(lengths, initial=first)) if are_offsets else lengths)
