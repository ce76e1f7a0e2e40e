"""Where an op reads what it is writing, the result depends on the kernel's order of work."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import torch

from structeq.errors import CaptureError
from structeq.index.strided import are_disjoint
from structeq.runtime import private
from structeq.tracing.memory import Window, box_of, same_window
from structeq.tracing.schemas import OpInfo

aten = torch.ops.aten

_ELEMENTWISE = {aten.copy.default, aten.masked_fill.Scalar, aten.masked_fill.Tensor, aten.floor_divide.default}
_ELEMENTWISE |= {aten._softmax.default, aten._log_softmax.default, aten.cumsum.default, aten.gelu.default}
_ACCUMULATING = {aten.addmm.default, aten.baddbmm.default, aten.addmv.default, aten.index_add.default}


def check_overlap(
    op: private.Op, arguments: dict[str, Any], info: OpInfo, window_of: Callable[[torch.Tensor], Window]
) -> None:
    windows = [
        (name, window_of(leaf))
        for name, value in arguments.items()
        for leaf in (value if isinstance(value, list | tuple) else [value])
        if isinstance(leaf, torch.Tensor)
    ]
    for name, window in windows:
        is_expanded = window.meta.numel and window.meta.is_expanded
        if name in info.written and is_expanded and op.overloadpacket not in (aten.fill_, aten.zero_):
            raise RuntimeError(f"{op}: more than one element of the written-to tensor is one memory location")
    for (name, written), (other_name, other) in itertools.permutations(windows, 2):
        if name not in info.written or other.memory is not written.memory:
            continue
        if same_window(other.meta, written.meta) and _reads_each_element_first(info, other_name):
            continue
        if not are_disjoint(box_of(written.meta), box_of(other.meta)):
            raise CaptureError(
                f"{op.overloadpacket} writes `{name}` while it reads the same memory as `{other_name}`",
                fix="clone one of the two",
            )


def _reads_each_element_first(info: OpInfo, argument: str) -> bool:
    twin = info.twin
    if twin is not None and (torch.Tag.pointwise in twin.tags or twin in _ELEMENTWISE):
        return True
    return info.is_out and argument == "self" and twin in _ACCUMULATING
