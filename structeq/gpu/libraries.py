"""Libraries ask about the device as they are imported, and keep the answer for the life of the process.

A worker's process ends with its job, so there they can be told of the pretended GPU. If a library turns out to be
written for one after it has seen the CPU, the job starts again in a new process.
"""

from __future__ import annotations

import sys
import traceback
from types import SimpleNamespace

from structeq.errors import StructeqError
from structeq.runtime.source import is_installed, is_users

_ABOUT_TRITON = ("triton.", "torch.utils._triton.")

process = SimpleNamespace(is_a_worker=False, starts_on_a_gpu=False, is_trying_the_cpu=False)


class WrittenForAGpu(BaseException):
    """It passes through the library's `except Exception`."""


class NeedsANewProcess(StructeqError):
    pass


def note_import(module: str, importer: str, package_asked_for: str) -> None:
    """A module of a library imports another, while the user's own code imports that package."""
    is_its_own = importer.partition(".")[0] == package_asked_for
    if process.is_a_worker and process.is_trying_the_cpu and is_its_own and f"{module}.".startswith(_ABOUT_TRITON):
        raise WrittenForAGpu


def may_be_told() -> bool:
    """Outside a worker, only a module of Triton kernels that is running, other than to be imported, is told."""
    if process.is_a_worker:
        return True
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    libraries = [f for f in frames if is_users(f.f_code.co_filename) and is_installed(f.f_code.co_filename)]
    is_importing = any(f.f_code.co_name == "<module>" and f.f_globals["__name__"] != "__main__" for f in libraries)
    return not is_importing and any("triton" in frame.f_globals for frame in libraries)
