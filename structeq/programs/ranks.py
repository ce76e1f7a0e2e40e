"""Being one rank of a distributed job, in a process that takes turns at all of them.

With `private.py` and `places.py`, this holds the uses of torch's private API: those of `torch.distributed`.
"""

from __future__ import annotations

import functools
import os
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as bindings
from torch.distributed import _functional_collectives, device_mesh
from torch.distributed import distributed_c10d as c10d
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.debug import _clear_sharding_prop_cache
from torch.testing._internal.distributed.fake_pg import FakeStore

from structeq.ir.mesh import Questions, Ranks
from structeq.programs import places
from structeq.programs.reducer import reducer_modelled
from structeq.runtime import private
from structeq.runtime.patching import patched

_TABLES = ("_pg_map", "_pg_names", "_pg_group_ranks", "_pg_backend_config", "_tags_to_pg", "_pg_to_tag")
_REDUCTIONS = {int(getattr(dist.ReduceOp, name.upper())): name for name in ("sum", "avg", "product", "min", "max")}

_NEW_GROUP = c10d._new_group_with_tag
_PICKLE: Callable[..., Any] = c10d._object_to_tensor
_requests: ContextVar[dict[Ranks, None]] = ContextVar("requests")

Work: Any = bindings.FakeWork


class Rank:
    """Its process groups exist only inside `active`, and they communicate nothing."""

    def __init__(self, number: int, world_size: int, questions: Questions | None) -> None:
        self.number, self._world_size, self._questions = number, world_size, questions
        self._state: dict[str, Any] = {name: {} for name in _TABLES} | {"_group_count": 0, "_world": c10d._World()}
        self._requests: dict[Ranks, None] = {}

    @contextmanager
    def active(self) -> Iterator[None]:
        numbers = {"RANK": self.number, "LOCAL_RANK": self.number, "WORLD_SIZE": self._world_size}
        with ExitStack() as stack:
            stack.enter_context(mock.patch.dict(os.environ, {name: str(value) for name, value in numbers.items()}))
            stack.enter_context(self._own_groups())
            if not dist.is_initialized():
                with private.outside_modes(), patched(c10d.sys, excepthook=c10d.sys.excepthook):  # type: ignore[attr-defined]
                    dist.init_process_group("fake", rank=self.number, world_size=self._world_size, store=FakeStore())
            # A script's own set-up finds the job already running, whatever backend and device it asks for.
            stack.enter_context(patched(dist, init_process_group=_nothing, destroy_process_group=_nothing))
            stack.enter_context(patched(c10d, _new_group_with_tag=_on_the_fake_backend(_NEW_GROUP, self._requests)))
            stack.callback(_requests.reset, _requests.set(self._requests))
            stack.enter_context(patched(device_mesh.DeviceMesh, __init__=_on_the_cpu(device_mesh.DeviceMesh.__init__)))
            stack.enter_context(
                patched(_functional_collectives, _maybe_wrap_tensor=_functional_collectives.wait_tensor)
            )
            stack.enter_context(patched(c10d, _object_to_tensor=_pickled))
            stack.enter_context(reducer_modelled())
            _clear_sharding_prop_cache()  # it would hand this rank another's place in the mesh
            stack.callback(_clear_sharding_prop_cache)
            if self._questions is not None:
                stack.enter_context(places.noted_in(self._questions))
            yield

    @contextmanager
    def _own_groups(self) -> Iterator[None]:
        outer = dict(c10d._world.pg_names)
        try:
            with patched(c10d, **self._state):
                _swap_registered(outer, c10d._world.pg_names)
                try:
                    yield
                finally:
                    self._state["_group_count"] = c10d._world.group_count
        finally:
            _swap_registered(self._state["_pg_names"], outer)


def _pickled(value: Any, device: Any, group: Any) -> Any:
    with private.outside_modes():
        return _PICKLE(value, "cpu", group)


def _nothing(*args: Any, **kwargs: Any) -> None:
    return None


def _swap_registered(old: dict[Any, Any], new: dict[Any, Any]) -> None:
    for name in old.values():
        bindings._unregister_process_group(name)
    for group, name in new.items():
        bindings._register_process_group(name, group)


def _on_the_fake_backend(new_group: Callable[..., Any], requests: dict[Ranks, None]) -> Callable[..., Any]:
    def make(ranks: Any = None, timeout: Any = None, *args: Any, **options: Any) -> Any:
        if ranks is not None and not options.get("use_local_synchronization") and not options.get("pg_tag"):
            requests[tuple(sorted(ranks))] = None
        return new_group(ranks, timeout, **{name: options[name] for name in options if name == "sort_ranks"})

    return make


def groups_requested() -> list[Ranks]:
    """By the active rank, in calls that every rank has to make."""
    return list(_requests.get())


def _on_the_cpu(initialise: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(initialise)
    def on_the_cpu(self: Any, device_type: str, *args: Any, **kwargs: Any) -> None:
        with private.outside_modes():
            initialise(self, "cpu", *args, **kwargs)

    return on_the_cpu


def _resolved(group: Any) -> Any:
    """An op receives its group boxed, or by name."""
    if isinstance(group, str):
        return bindings._resolve_process_group(group)  # type: ignore[arg-type]
    return dist.ProcessGroup.unbox(group) if isinstance(group, torch.ScriptObject) else group


def ranks_of(group: Any) -> Ranks:
    return tuple(dist.get_process_group_ranks(_resolved(group)))


def number_among_twins(group: Any) -> int:
    """Groups of the same ranks are separate channels. This counts those that were made before it."""
    members, group = ranks_of(group), _resolved(group)
    return [other for other, ranks in c10d._world.pg_group_ranks.items() if tuple(ranks) == members].index(group)


def is_batching() -> bool:
    """Whether the transfer that is starting is part of a `batch_isend_irecv`."""
    return any(frame.f_code is c10d.batch_isend_irecv.__code__ for frame, _ in traceback.walk_stack(None))


def reduction_of(op: Any) -> str | None:
    return op.lower() if isinstance(op, str) else _REDUCTIONS.get(op.op())


def local_part(tensor: torch.Tensor) -> torch.Tensor:
    return tensor._local_tensor if isinstance(tensor, DTensor) else tensor
