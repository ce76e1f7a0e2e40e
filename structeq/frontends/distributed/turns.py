"""Threads of which one runs at a time, each until it ends or has to wait for another."""

from __future__ import annotations

import contextvars
import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from typing import Any

from structeq.errors import NotReplayable
from structeq.runtime import private

_SECONDS_TO_UNWIND = 5

_own_turn: contextvars.ContextVar[_Turn | None] = contextvars.ContextVar("turn", default=None)


class _Cancelled(BaseException):
    """No `Exception`, so that the user's code does not swallow it."""


class _Turn:
    def __init__(self, work: Callable[[], Any], surroundings: Callable[[], AbstractContextManager[Any]]) -> None:
        self._work, self._surroundings, self._modes = work, surroundings, private.entered_modes()
        self._go, self._paused = threading.Semaphore(0), threading.Semaphore(0)
        self.is_ready: Callable[[], bool] = lambda: True
        self.has_ended = self.is_cancelled = False
        self.result: Any = None
        self.error: BaseException | None = None
        self._thread = threading.Thread(target=contextvars.copy_context().run, args=(self._run,), daemon=True)
        self._thread.start()

    def _run(self) -> None:
        _own_turn.set(self)
        try:
            self._await_turn()
            with ExitStack() as stack:
                for mode in self._modes:  # each thread has its own
                    stack.enter_context(mode)
                self.result = self._work()
        except BaseException as error:
            self.error = error
        self.has_ended = True
        self._paused.release()

    def _await_turn(self) -> None:
        self._go.acquire()
        stop_if_cancelled()

    def pause(self, until: Callable[[], bool]) -> None:
        self.is_ready = until
        self._paused.release()
        self._await_turn()

    def take(self) -> None:
        with self._surroundings():
            self._go.release()
            self._paused.acquire()

    def cancel(self) -> None:
        self.is_cancelled = True
        with self._surroundings():
            self._go.release()
            self._thread.join(_SECONDS_TO_UNWIND)


def stop_if_cancelled() -> None:
    if (turn := _own_turn.get()) is not None and turn.is_cancelled:
        raise _Cancelled


def wait_until(condition: Callable[[], bool]) -> None:
    """Let the other threads run until it holds."""
    if not condition():
        if (turn := _own_turn.get()) is None:
            raise NotReplayable("the ranks communicate in their constructors")
        stop_if_cancelled()
        turn.pause(condition)


def in_turns(
    works: Sequence[Callable[[], Any]], surroundings: Sequence[Callable[[], AbstractContextManager[Any]]]
) -> list[Any]:
    """Each work's result. What is process-wide goes in its surroundings, which are entered for each of its turns."""
    turns: list[_Turn] = []
    try:
        turns += map(_Turn, works, surroundings)
        while unfinished := [turn for turn in turns if not turn.has_ended]:
            turn = next((turn for turn in unfinished if turn.is_ready()), None)
            if turn is None:
                raise NotReplayable("a rank waits in one pass for what another does in the next")
            turn.take()
            if turn.error is not None:
                raise turn.error
        return [turn.result for turn in turns]
    finally:
        for turn in turns:
            if not turn.has_ended:
                turn.cancel()
