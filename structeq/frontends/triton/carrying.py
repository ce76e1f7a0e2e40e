"""The tensors that a loop carries from trip to trip.

Whatever does not depend on them is computed for all trips at once, along an axis. The rest is the body of a scan, which
sees that axis one position at a time.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch

from structeq.errors import CaptureError
from structeq.frontends.triton.block_ops import KernelValue
from structeq.frontends.triton.buffers import Pointer
from structeq.frontends.triton.known import Known
from structeq.index.expressions import axes_in
from structeq.runtime.source import Site
from structeq.tracing.bodies import OpenBody
from structeq.tracing.recorder import Recorder


class Carrying:
    def __init__(self, recorder: Recorder, axis: int, count: int, site: Site, outer: Sequence[Carrying]) -> None:
        self._recorder, self.axis, self._outer = recorder, axis, list(outer)
        self._body, self._start = OpenBody(count, site), len(recorder.history.nodes)
        self._requirements = len(recorder.requirements)
        self._carried: list[torch.Tensor] = []

    def carried(self, initial: torch.Tensor) -> torch.Tensor:
        parameter = self._body.carried(self._recorder.read(initial))
        for outer in self._outer:
            outer._body.include(parameter)
        self._carried.append(self._recorder.tensor(parameter))
        return self._carried[-1]

    def reaches(self, value: KernelValue) -> bool:
        """Whether the value is one of a single trip."""
        tensor = value.offsets if isinstance(value, Pointer) else value
        data = tensor.data if isinstance(tensor, Known) else tensor
        return data is not None and self._body.contains(self._recorder.read(data))

    def in_one_trip(self, value: KernelValue) -> KernelValue:
        if isinstance(value, Pointer):
            raise CaptureError("an access to memory depends on a tensor that its loop carries")
        if isinstance(value, Known):
            numbers = {axis.number for axis in axes_in([value.expression, *value.conditions])}
            if value.data is None and self.axis not in numbers:
                return value
            if value.has_wrapped:
                raise CaptureError("an integer overflows its 32 bits")
            value = value.as_tensor()
        if value.shape[self.axis] == 1:
            return value
        if self.reaches(value):
            raise CaptureError("a value of one trip is combined with those of all trips")
        rows = value.unsqueeze(0).transpose(0, self.axis + 1)
        return self._recorder.tensor(self._body.sliced(self._recorder.read(rows)))

    def closed(self, updates: Sequence[torch.Tensor], collects: bool) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
        """The values after the loop, and with `collects`, those before each trip."""
        recorder = self._recorder
        if any(map(self._body.contains, recorder.requirements[self._requirements :])):
            raise CaptureError("an op that can raise depends on a tensor that its loop carries")
        alike = (update.expand(own.shape).to(own.dtype) for update, own in zip(updates, self._carried, strict=True))
        collected = self._carried if collects else []
        scan, arguments = self._body.closed(list(map(recorder.read, alike)), list(map(recorder.read, collected)))
        nodes = recorder.history.nodes
        nodes[self._start :] = [node for node in nodes[self._start :] if not self._body.contains(node)]
        results = recorder.wrap(recorder.unpack(recorder.emit(scan, tuple(arguments), {}, scan.meta), scan.meta))
        finals, befores = results[: len(updates)], results[len(updates) :]
        return finals, [rows.transpose(0, self.axis + 1).squeeze(0) for rows in befores]
