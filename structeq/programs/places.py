"""Noticing when a rank's code asks for its place in the job. Along any other axis, all ranks run the same Python."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from types import FrameType
from typing import Any

import torch.distributed as dist
from torch.distributed import _functional_collectives, c10d_logger, device_mesh
from torch.distributed import distributed_c10d as c10d

from structeq.ir.mesh import Questions
from structeq.runtime.patching import patched

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_TORCHS = {module.__file__ for module in (c10d, c10d_logger, device_mesh, _functional_collectives)}
_WRAPPERS = {__file__, os.path.join(os.path.dirname(__file__), "ranks.py"), c10d_logger.__file__}
_VARIABLES = ("RANK", "LOCAL_RANK")
_ABOUT_GROUPS = ("get_process_group_ranks", "get_global_rank", "get_group_rank")
_ABOUT_MESHES = ("get_coordinate", "_sym_get_coordinate", "__repr__")
_DISCREET = frozenset(
    [
        "init_device_mesh",
        "__getitem__",
        "_flatten",
        "_unflatten",
        "get_group",
        "get_all_groups",
        "size",
        "get_world_size",
        "barrier",
        "all_reduce",
        "all_reduce_coalesced",
        "all_gather",
        "all_gather_into_tensor",
        "all_gather_tensor",
        "all_gather_single",
        "reduce_scatter",
        "reduce_scatter_tensor",
        "reduce_scatter_single",
        "all_to_all",
        "all_to_all_single",
    ]
)
"""Functions of torch's that look the rank up, and do not tell."""

_questions: ContextVar[Questions | None] = ContextVar("questions", default=None)


@contextmanager
def noted_in(questions: Questions) -> Iterator[None]:
    with ExitStack() as stack:
        if _questions.get() is None:
            meshes = device_mesh.DeviceMesh
            methods = {name: _noting(vars(meshes)[name]) for name in _ABOUT_MESHES if name in vars(meshes)}
            stack.enter_context(patched(meshes, mesh=property(_noting(vars(meshes)["mesh"].fget)), **methods))
            stack.enter_context(patched(dist.ProcessGroup, rank=_noting(dist.ProcessGroup.rank, is_of_a_group=True)))
            stack.enter_context(patched(dist, **{name: _noting(getattr(dist, name)) for name in _ABOUT_GROUPS}))
            stack.enter_context(patched(type(os.environ), __getitem__=_noting_variables(type(os.environ).__getitem__)))
        stack.callback(_questions.reset, _questions.set(questions))
        yield


def _noting(function: Callable[..., Any], is_of_a_group: bool = False) -> Callable[..., Any]:
    @functools.wraps(function)
    def ask(*args: Any, **kwargs: Any) -> Any:
        _note(sys._getframe(1), args[0] if is_of_a_group else None)
        return function(*args, **kwargs)

    return ask


def _noting_variables(look_up: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    def ask(environment: Any, name: Any) -> Any:
        if name in _VARIABLES:
            _note(sys._getframe(1), None)
        return look_up(environment, name)

    return ask


def _note(frame: FrameType | None, group: Any) -> None:
    """`group` is the one within which the place is asked for. None stands for the whole job."""
    if (questions := _questions.get()) is None:
        return
    entry = None
    while frame is not None and frame.f_code.co_filename in _TORCHS | _WRAPPERS:
        if frame.f_code is c10d.get_rank.__code__:
            group = frame.f_locals["group"]
        entry = entry if frame.f_code.co_filename in _WRAPPERS else frame.f_code.co_name
        frame = frame.f_back
    if entry in _DISCREET or (frame is not None and frame.f_code.co_filename.startswith(_PACKAGE)):
        return
    members = c10d._world.pg_group_ranks.get(group) if entry in (None, "get_rank", "get_local_rank") else None
    questions.add(None if members is None else tuple(members))
