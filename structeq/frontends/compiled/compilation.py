"""Dynamo's hook on frames, with a cache of its own, so that a program is compiled in the middle of being traced."""

from __future__ import annotations

import collections
import dataclasses
import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import CodeType
from typing import Any, NamedTuple

from structeq.errors import NotReplayable
from structeq.frontends.compiled import dynamo, pretence
from structeq.frontends.compiled.stages import LeftAsSource, Stages, examples_on
from structeq.options import Stage
from structeq.runtime import flex, patching, private
from structeq.runtime.compiler import eager_compiler, is_added_by_dynamo
from structeq.runtime.progress import report
from structeq.runtime.settings import preserved_settings
from structeq.runtime.source import Frame, is_ours, is_users
from structeq.tracing.symbolic import Symbolic


class _Compiled(NamedTuple):
    """What Dynamo made of one frame."""

    backend: Any
    guarded: Any
    added: dict[str, Any]  # to the globals of the frame


@dataclasses.dataclass(frozen=True)
class _Hook:
    """Dynamo's own cache tells its entries apart by comparing these."""

    backend: Any
    handle: Callable[[Any, Any], Any] = dataclasses.field(compare=False)

    def __call__(self, frame: Any, cache_entry: Any, frame_state: Any) -> Any:
        return self.handle(frame, frame_state)


class Compilation:
    """All that is compiled for one program."""

    def __init__(self, stage: Stage) -> None:
        self.stages = Stages(stage)
        self.backends: dict[str, bool] = {}  # and whether each is torch's own
        self.eager_frames: dict[Frame, str] = {}  # that Dynamo leaves as they are, with its reason
        self.source_frames: dict[Frame, str] = {}  # that are compiled for a user, but not here
        self._known: dict[CodeType, list[_Compiled]] = collections.defaultdict(list)
        self._lent: list[tuple[dict[str, Any], str]] = []

    @contextmanager
    def running(self, watcher: flex.Watcher = flex.Watcher()) -> Iterator[None]:  # noqa: B008
        """Whatever is patched from here on is capture's, and the compiler must not see it."""
        outer_patches = patching.count()

        def hook_for(callback: Any) -> _Hook | None:
            if flex.is_its_own_call():
                return None
            backend = dynamo.backend_of(callback)
            self.backends.update([dynamo.described(backend)])
            if self.stages.stage == "source":
                return None
            return _Hook(backend, functools.partial(self._handle, callback, outer_patches))

        try:
            with (
                dynamo.hooked(hook_for),
                dynamo.higher_order_ops_opened(lambda: self.stages.graphs > 0),
                eager_compiler(watcher),
            ):
                yield
        finally:
            dynamo.forget(self._known)
            while self._lent:
                namespace, name = self._lent.pop()
                namespace.pop(name, None)

    def _handle(self, callback: Any, outer_patches: int, frame: Any, frame_state: Any) -> Any:
        code = frame.f_code
        if is_ours(code.co_filename):
            return dynamo.skip_with_its_calls(for_good=True)
        if _start_of(code) in self.source_frames:
            return dynamo.skip_with_its_calls(for_good=False)
        with patching.suspended(outer_patches), private.outside_all_modes(), examples_on("meta"):
            backend = dynamo.backend_of(callback)
            for known in self._known.get(code, ()):
                self._lend(frame.f_globals, {name: known.added[name] for name in known.added.keys() - frame.f_globals})
                if known.backend == backend and dynamo.guards_hold(known.guarded, frame):
                    return dynamo.for_this_call(known.guarded)
            return self._compile(callback, frame, frame_state)

    def _lend(self, namespace: dict[str, Any], names: dict[str, Any]) -> None:
        """Compiled code finds its graphs among the user's globals. They are there only while the program runs."""
        namespace.update(names)
        self._lent += [(namespace, name) for name in names]

    def _compile(self, callback: Any, frame: Any, frame_state: Any) -> Any:
        code, before = frame.f_code, set(frame.f_globals)
        if not dynamo.is_torchs_own(code):
            report(f"compiling {code.co_name}")
        try:
            with (
                preserved_settings(),
                dynamo.taking_as_plain(Symbolic),
                pretence.told_to_dynamo(),
                self.stages.installed(),
            ):
                outcome = callback(frame, None, frame_state)
        except Exception as error:
            if not isinstance(cause := dynamo.cause_of(error), LeftAsSource):
                raise NotReplayable(
                    f"torch.compile fails here, with {dynamo.in_words(error)}",
                    where=_start_of(code).excerpt(),
                    fix="if it compiles for you, check its source with --compiled-stage source",
                ) from error
            self.source_frames[_start_of(code)] = str(cause)
            return dynamo.skip_with_its_calls(for_good=False)
        finally:
            self._lent += [(frame.f_globals, name) for name in frame.f_globals.keys() - before]
        if outcome.guarded_code is None:
            if is_users(code.co_filename) and (reason := dynamo.reason_for_giving_up(outcome)):
                self.eager_frames[_start_of(code)] = reason
            return outcome
        added = {
            name: value for name, value in frame.f_globals.items() if name not in before or is_added_by_dynamo(name)
        }
        self._known[code].insert(0, _Compiled(dynamo.backend_of(callback), outcome.guarded_code, added))
        return dynamo.for_this_call(outcome.guarded_code)


def _start_of(code: CodeType) -> Frame:
    return Frame(code.co_filename, code.co_firstlineno, code.co_name)
