"""A model of the C++ reducer of `DistributedDataParallel`. The rest of that wrapper is torch's own code."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.nn.parallel import DistributedDataParallel

from structeq.errors import CaptureError
from structeq.runtime import private
from structeq.runtime.patching import patched

_UNFINISHED = (
    "Expected to have finished reduction in the prior iteration before starting a new one: "
    "some parameters got no gradient, and find_unused_parameters is off"
)
_MODELLED = "DistributedDataParallel's C++ reducer does what its model does, which keeps the first step's buckets"
_BUILT_IN = {"ALLREDUCE": default_hooks.allreduce_hook, "FP16_COMPRESS": default_hooks.fp16_compress_hook}

listeners: list[Callable[[str], None]] = []
"""They are told what is assumed."""


class _Bucket:
    """What a communication hook is given."""

    def __init__(self, number: int, is_last: bool, parameters: list[torch.Tensor]) -> None:
        self._parameters = parameters
        self._buffer = torch.cat([_gradient_of(parameter).reshape(-1) for parameter in parameters])
        self.index, self.is_last, self.parameters = lambda: number, lambda: is_last, lambda: parameters

    def buffer(self) -> torch.Tensor:
        return self._buffer

    def set_buffer(self, tensor: torch.Tensor) -> None:
        self._buffer = tensor

    def gradients(self) -> list[torch.Tensor]:
        parts = self._buffer.split([parameter.numel() for parameter in self._parameters])
        return [part.view(parameter.shape) for part, parameter in zip(parts, self._parameters)]


def _gradient_of(parameter: torch.Tensor) -> torch.Tensor:
    return torch.zeros_like(parameter) if parameter.grad is None else parameter.grad


class Reducer:
    def __init__(
        self,
        parameters: list[torch.Tensor],
        buckets: list[list[int]],
        size_limits: list[int],
        group: dist.ProcessGroup,
        are_sparse: list[bool],
        bucket_bytes: int,
        finds_unused: bool,
        *options: Any,
    ) -> None:
        if any(are_sparse):
            _refuse("sparse gradients")
        self._parameters, self._buckets, self._group, self._finds_unused = parameters, buckets, group, finds_unused
        self.hook: Callable[[_Bucket], Any] | None = None
        self._is_expecting = False
        self._used: set[int] = set()  # since the last reduction, so under `no_sync` too
        self._ready: set[int] = set()
        self._unused: set[int] = set()
        self._accumulators = [torch.autograd.graph.get_gradient_edge(parameter).node for parameter in parameters]
        for index, accumulator in enumerate(self._accumulators):
            accumulator.register_hook(functools.partial(self._after_accumulating, index))

    def set_logger(self, logger: Any) -> None: ...

    def prepare_for_forward(self) -> None: ...

    def _rebuild_buckets(self) -> bool:
        if self._ready:
            raise RuntimeError(_UNFINISHED)
        return False

    def prepare_for_backward(self, outputs: Sequence[torch.Tensor]) -> None:
        for note in listeners:
            note(_MODELLED)
        self._is_expecting, self._ready, self._unused = True, set(), set()
        if self._finds_unused:
            reached = _nodes_behind(outputs)
            self._unused = {index for index, node in enumerate(self._accumulators) if node not in reached}

    def _after_accumulating(self, index: int, *gradients: Any) -> None:
        if self._finds_unused and self._parameters[index].grad is not None:
            self._used.add(index)
        if not self._is_expecting:
            return
        if index in self._ready | self._unused:
            raise RuntimeError("Expected to mark a variable ready only once")
        self._ready.add(index)
        if len(self._ready) + len(self._unused) == len(self._parameters):
            with torch.no_grad():
                private.after_the_backward(functools.partial(self._finish, self._reduced()))

    def _reduced(self) -> dict[int, torch.Tensor]:
        """With no hook, nothing shows the buckets, so each gradient is reduced by itself."""
        reduced: dict[int, torch.Tensor] = {}
        for number, indices in enumerate(self._buckets):
            parameters = [self._parameters[index] for index in indices]
            if self.hook is None:
                gradients = [_gradient_of(own).contiguous() / self._group.size() for own in parameters]
                for gradient in gradients:
                    dist.all_reduce(gradient, group=self._group)
            else:
                bucket = _Bucket(number, number == len(self._buckets) - 1, parameters)
                bucket.set_buffer(private.tree_leaves(self.hook(bucket).wait())[0])
                gradients = bucket.gradients()
            reduced |= dict(zip(indices, gradients))
        return reduced

    @torch.no_grad()
    def _finish(self, reduced: dict[int, torch.Tensor]) -> None:
        """A parameter that no rank has used keeps the gradient that it had."""
        uses = torch.tensor([index in self._used or not self._finds_unused for index in reduced], dtype=torch.int32)
        if self._finds_unused:
            dist.all_reduce(uses, group=self._group)
        for (index, gradient), count in zip(reduced.items(), uses.numpy()):
            parameter = self._parameters[index]
            if count:
                parameter.grad = _gradient_of(parameter).copy_(gradient)
        self._is_expecting, self._ready, self._unused, self._used = False, set(), set(), set()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        _refuse(f"its reducer's {name}")


def _refuse(feature: str) -> NoReturn:
    raise CaptureError(f"DistributedDataParallel cannot be captured with {feature}")


def _nodes_behind(outputs: Sequence[torch.Tensor]) -> set[Any]:
    pending = [output.grad_fn for output in outputs if output.grad_fn is not None]
    reached = set(pending)
    while pending:
        new = {node for node, _ in pending.pop().next_functions if node is not None} - reached
        reached |= new
        pending += new
    return reached


class _Logger:
    def __init__(self, reducer: Reducer) -> None: ...

    def __getattr__(self, name: str) -> Any:
        return lambda *args, **kwargs: None


def _set_hook(reducer: Reducer, state: Any, hook: Callable[..., Any]) -> None:
    reducer.hook = functools.partial(hook, state)


def _broadcast(group: dist.ProcessGroup, tensors: list[torch.Tensor], size: int, source: int) -> None:
    for tensor in tensors:
        dist.broadcast(own := tensor.detach().contiguous(), group=group, group_src=source)
        if not tensor.is_contiguous():
            tensor.detach().copy_(own)


@contextmanager
def reducer_modelled() -> Iterator[None]:
    initialise = DistributedDataParallel.__init__

    @functools.wraps(initialise)
    def on_one_device(
        self: Any, module: Any, device_ids: Any = None, output_device: Any = None, *args: Any, **kwargs: Any
    ) -> None:
        initialise(self, module, None, None, *args, **kwargs)

    stand_ins = {
        "Reducer": Reducer,
        "Logger": _Logger,
        "_register_comm_hook": _set_hook,
        "_register_builtin_comm_hook": lambda own, kind: _set_hook(own, own._group, _BUILT_IN[kind.name]),
        "_broadcast_coalesced": _broadcast,
        "_verify_params_across_processes": lambda *args: None,  # the collectives are held against each other anyway
    }
    with patched(dist, **stand_ins), patched(DistributedDataParallel, __init__=on_one_device):
        yield
