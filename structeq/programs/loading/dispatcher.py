"""What a side does to torch's dispatcher: kernels for ops that have one already, and ops that it defines again."""

from __future__ import annotations

import inspect
import traceback
import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

from torch.library import Library

from structeq.errors import LoadError
from structeq.programs.loading.holders import Changes, DictHolder, Namespace
from structeq.runtime import private
from structeq.runtime.patching import patched
from structeq.runtime.source import Frame, is_users, users_frame

_IMPL: Callable[..., None] = Library.impl
_DESTROY: Callable[..., None] = Library._destroy
_DEFINE: Callable[..., str] = Library.define
_REGISTRARS = (__file__, _IMPL.__code__.co_filename, inspect.getfile(private.CustomOp))
_KEYS = ("CPU", "CUDA", "Composite", "Autograd", "Autocast", "ADInplaceOrView", "BackendSelect")


class Override(NamedTuple):
    op: str  # as in `aten::tanh`
    key: str
    kernel: Any
    options: dict[str, Any]
    library: Library
    frame: Frame | None


class ReplacedKernels:
    """A side's kernels that replace others. They are registered only inside `in_force`."""

    def __init__(self) -> None:
        self.entries: list[Override] = []
        self._defined: set[str] = set()  # this side's own ops, to which it may give any kernels
        self._registered = ExitStack()

    def replaced(self, changes: Changes) -> list[tuple[str, Frame | None]]:
        """The ops, and the lines where those are known. A `custom_op` keeps its kernels in a dict as well."""
        changed = {id(holder.owner) for holder, _ in changes}
        ops = [name for name, op in private.custom_ops().items() if id(private.kernels_of(op)) in changed]
        return [(entry.op, entry.frame) for entry in self.entries] + [
            (op, None) for op in ops if op not in self._defined
        ]

    def adopt(self, entries: list[Override]) -> None:
        self.entries += [entry for entry in entries if not any(entry is known for known in self.entries)]
        self._register()

    @contextmanager
    def in_force(self) -> Iterator[None]:
        def impl(library: Library, op: Any, kernel: Any, dispatch_key: str = "", **options: Any) -> None:
            name = op.name() if isinstance(op, private.Op) else op
            name = name if "::" in name else f"{library.ns}::{name}"
            key = dispatch_key or library.dispatch_key or "CompositeImplicitAutograd"
            if (
                name.partition(".")[0] not in self._defined
                and _is_called_by_the_user()
                and _replaces_a_kernel(name, key)
            ):
                self.adopt([Override(name, key, kernel, options, library, users_frame())])
            else:
                _IMPL(library, op, kernel, dispatch_key, **options)

        def define(library: Library, *args: Any, **kwargs: Any) -> str:
            name = _DEFINE(library, *args, **kwargs)
            self._defined.add(f"{library.ns}::{name.rpartition('::')[2].partition('.')[0]}")
            return name

        def withdraw(library: Library) -> None:
            _DESTROY(library)
            if any(entry.library is library for entry in self.entries):
                self._register()

        with patched(Library, define=define, impl=impl, _destroy=withdraw), self._registered:
            self._register()
            yield

    def _register(self) -> None:
        self._registered.close()
        for entry in self.entries:
            if entry.library.m is not None:
                library = self._registered.enter_context(private.scoped_library(entry.op.partition("::")[0]))
                with warnings.catch_warnings(action="ignore"):
                    _IMPL(library, entry.op, entry.kernel, entry.key, **entry.options | {"allow_override": True})


def _is_called_by_the_user() -> bool:
    files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(None))
    return is_users(next(file for file in files if file not in _REGISTRARS))


def _replaces_a_kernel(op: str, key: str) -> bool:
    return key.startswith(_KEYS) and (op.startswith(("aten::", "prims::")) or private.has_kernel(op, key))


def earlier_definitions(earlier: dict[str, Any]) -> Changes:
    """torch keeps one `custom_op` of a name. These changes give each that was defined again its earlier meaning."""
    changes: Changes = {}
    for name, current in private.custom_ops().items():
        if (first := earlier.get(name, current)) is current:
            continue
        (own, theirs), registry = (Namespace(first), Namespace(current)), DictHolder(private.CUSTOM_OP_REGISTRY)
        if own.part["_schema"] != theirs.part["_schema"]:
            raise LoadError(f"production defines {name} again, with other arguments", fix="give its op another name")
        own.part["_opoverload"] = theirs.part["_opoverload"]
        changes |= {(theirs, field): own.part[field] for field in private.CUSTOM_OP_MEANING}
        changes[registry, name] = weakref.ref(first)
    return changes
