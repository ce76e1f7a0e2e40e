"""Ranks of which one runs at a time, each until it ends or has to wait for another. Only then is a thread needed."""

from __future__ import annotations

import contextvars
import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from typing import Any

from structeq.programs.loading.isolation import left_in_the_middle
from structeq.runtime import limits, private

_SECONDS_TO_UNWIND = 5

Surroundings = Callable[[], AbstractContextManager[Any]]

_own_turn: contextvars.ContextVar[_Turn | None] = contextvars.ContextVar("turn", default=None)


class _Cancelled(BaseException):
    """No `Exception`, so that the user's code does not swallow it."""


class _Turn:
    def __init__(self, work: Callable[[], Any], surroundings: Surroundings) -> None:
        self._work, self._surroundings, self._entered = work, surroundings, ExitStack()
        self._go, self._paused = threading.Semaphore(0), threading.Semaphore(0)
        self._thread: threading.Thread | None = None
        self._give_way = self._to_the_first_thread
        self.is_ready: Callable[[], bool] = lambda: True
        self.has_begun = self.has_ended = self.is_cancelled = False
        self.result: Any = None
        self._error: BaseException | None = None

    def run_here(self, give_way: Callable[[], None]) -> None:
        self.has_begun, self._give_way, outer = True, give_way, _own_turn.set(self)
        try:
            with self._entered:
                self._entered.enter_context(self._surroundings())
                self.result = self._work()
        finally:
            self.has_ended = True
            _own_turn.reset(outer)

    def pause(self, until: Callable[[], bool]) -> None:
        self.is_ready = until
        with left_in_the_middle():
            self._entered.close()
        try:
            with limits.waiting():
                self._give_way()
        finally:
            with left_in_the_middle():
                self._entered.enter_context(self._surroundings())
        stop_if_cancelled()

    # In a thread of its own.

    def take(self, state: private.ThreadState, context: contextvars.Context) -> None:
        if self._thread is None:
            self._thread = threading.Thread(target=context.copy().run, args=(self._run, state), daemon=True)
            self._thread.start()
        else:
            self._go.release()
        self._paused.acquire()
        if self._error is not None:
            raise self._error

    def _run(self, state: private.ThreadState) -> None:
        try:
            with state.entered():
                self.run_here(self._to_the_first_thread)
        except BaseException as error:
            self._error = error
        self._paused.release()

    def _to_the_first_thread(self) -> None:
        self._paused.release()
        self._go.acquire()

    def cancel(self) -> None:
        self.is_cancelled = True
        if self._thread is not None:
            self._go.release()
            self._thread.join(_SECONDS_TO_UNWIND)


def stop_if_cancelled() -> None:
    if (turn := _own_turn.get()) is not None and turn.is_cancelled:
        raise _Cancelled


def wait_until(condition: Callable[[], bool]) -> bool:
    """Let the other ranks run until it holds. False if none of them can go on before that."""
    if not condition() and (turn := _own_turn.get()) is not None:
        stop_if_cancelled()
        turn.pause(condition)
    return condition()


def in_turns(works: Sequence[Callable[[], Any]], surroundings: Sequence[Surroundings]) -> list[Any]:
    """Each work's result. What is process-wide goes in its surroundings, which are entered for each of its turns."""
    turns, state, context = list(map(_Turn, works, surroundings)), private.ThreadState(), contextvars.copy_context()
    failures: list[BaseException] = []

    def run_others(waiting: _Turn | None) -> None:
        while others := [turn for turn in turns if not turn.has_ended and turn is not waiting]:
            ready = next((turn for turn in others if turn.is_ready()), None)
            if waiting is not None and (ready is None or waiting.is_ready()):
                return
            try:
                (ready or others[0]).take(state, context)
            except Exception as error:  # it must not pass through the code of the rank that waits
                if waiting is None:
                    raise
                failures.append(error)
                raise _Cancelled from None

    try:
        for turn in turns:
            if any(other.has_begun and not other.has_ended for other in turns):
                break
            if not turn.has_begun:
                turn.run_here(lambda turn=turn: run_others(turn))  # type: ignore[misc]
        run_others(None)
        return [turn.result for turn in turns]
    except BaseException:
        if failures:  # the autograd engine may have wrapped the cancellation
            raise failures[0] from failures[0].__cause__
        raise
    finally:
        for turn in turns:
            if not turn.has_ended:
                turn.cancel()
