"""From torch's ops and `Work` handles to the starts of collectives and the waits for them."""

from __future__ import annotations

import abc
import collections
import functools
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any, Generic, TypeVar

import torch
import torch.distributed as dist

from structeq.frontends.distributed.collectives import TRANSFERS, Contribution, decode
from structeq.programs import ranks
from structeq.runtime import private
from structeq.runtime.patching import patched
from structeq.runtime.source import users_frame
from structeq.tracing.schemas import with_defaults

Started = TypeVar("Started")


class _Future:
    """Its callbacks run when it is waited for."""

    def __init__(self, compute: Callable[[], Any]) -> None:
        self.wait = self.value = functools.cache(compute)

    def then(self, callback: Callable[[_Future], Any]) -> _Future:
        return _Future(lambda: (self.wait(), callback(self))[1])


class Calls(abc.ABC, Generic[Started]):
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._works: dict[int, tuple[Any, list[Started], Any]] = {}
        self._polls: collections.Counter[Hashable] = collections.Counter()

    @abc.abstractmethod
    def _start(self, call: Contribution, is_batched: bool) -> Started: ...

    @abc.abstractmethod
    def _wait(self, operations: list[Started], blocks: bool) -> None:
        """Some may have been waited for already."""

    @abc.abstractmethod
    def _using(self, tensor: torch.Tensor) -> list[Started]:
        """The operations in flight on the tensor's memory."""

    @contextmanager
    def connected(self) -> Iterator[None]:
        def wait(work: Any, *args: Any, **kwargs: Any) -> bool:
            self._wait(self._works.get(id(work), (None, [], None))[1], blocks=True)
            return True

        def is_completed(work: Any) -> bool:
            """Asking once is no wait. Asking again on the same line, as a loop does, is one."""
            poll = id(work), self._line()
            self._polls[poll] += 1
            return self._polls[poll] > 1 and wait(work)

        def get_future(work: Any) -> _Future:
            return _Future(lambda: wait(work) and private.tree_leaves(self._works[id(work)][2]))

        with patched(ranks.Work, wait=wait, is_completed=is_completed, get_future=get_future):
            yield

    def _line(self) -> Hashable:
        return users_frame()

    def dispatch(self, op: private.Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name, schema = op.overloadpacket.__name__, private.schema(op)
        if name in ("wait_tensor", "_wrap_tensor_autograd"):
            self._wait(self._using(args[0]), blocks=False)
            return args[0].detach()
        positional, keywords = with_defaults(op, args, kwargs)
        arguments = dict(zip((parameter.name for parameter in schema.arguments), positional)) | keywords
        calls, returned = decode(name, arguments, dist.get_rank())
        is_batched = name == "batch_p2p_ops" or (any(c.kind in TRANSFERS for c in calls) and ranks.is_batching())
        operations = [self._start(call, is_batched) for call in calls]
        if op.namespace != "c10d":
            return returned
        if not arguments.get("async_op", bool(schema.returns)):
            self._wait(operations, blocks=True)
        work = ranks.Work()
        self._works[id(work)] = work, operations, returned
        return (None, work.boxed(), (returned, work.boxed()))[len(schema.returns)]
