"""The Python code that a program is made of, and the names by which it asks about its surroundings."""

from __future__ import annotations

import dis
import functools
import linecache
import types
from collections.abc import Collection, Iterable, Iterator
from typing import Any, NamedTuple

from structeq.programs.program import Instance
from structeq.programs.snapshot import Snapshot
from structeq.runtime.bytecode import with_inner_functions
from structeq.runtime.source import Frame, is_own

Namespace = dict[str, Any]


class Function(NamedTuple):
    code: types.CodeType
    namespace: Namespace  # its globals

    @property
    def file(self) -> str:
        return self.code.co_filename

    def mentions(self, words: Collection[str]) -> Iterator[tuple[str, Frame]]:
        """Each use of one of the words: as a name, as a string, or as the true name of an imported function."""
        if self.words.isdisjoint(words):
            return
        for instruction in dis.get_instructions(self.code):
            line = instruction.positions.lineno if instruction.positions else None
            if not line or instruction.opname.endswith("FAST"):
                continue
            for word in self._meanings(instruction.argval):
                if word in words:
                    yield word, Frame(self.file, line, self.code.co_name)

    @property
    def words(self) -> set[str]:
        return {word for value in (*self.code.co_names, *self.code.co_consts) for word in self._meanings(value)}

    def _meanings(self, value: object) -> list[str]:
        if not isinstance(value, str):
            return []
        named = self.namespace.get(value)
        return [value, named.__name__] if isinstance(named, types.FunctionType | types.BuiltinFunctionType) else [value]


class Code:
    """The functions that a program's objects reach in the user's own files, and all that were seen to run."""

    def __init__(self, instance: Instance) -> None:
        self._functions: dict[tuple[str, types.CodeType, int], Function] = {}
        for function in Snapshot(instance.targets()).functions:
            self.add(Function(code, function.__globals__) for code in with_inner_functions(function.__code__))
        self._reached = set(self._functions)

    def add(self, functions: Iterable[Function]) -> None:
        for function in functions:
            self._functions.setdefault((function.file, function.code, id(function.namespace)), function)

    def add_modules(self, namespaces: Iterable[Namespace]) -> None:
        """What these ran when they were imported."""
        for namespace in namespaces:
            file = namespace.get("__file__")
            if isinstance(file, str) and (code := _compiled(file, "".join(linecache.getlines(file)))):
                self.add([Function(code, namespace)])

    @property
    def own(self) -> list[Function]:
        return [function for function in self._functions.values() if is_own(function.file)]

    def unreached(self) -> dict[str, types.FunctionType]:
        """The user's functions that ran although no object leads to them, as a custom op's backward does.

        Each is a stand-in that has the function's globals, and an empty closure.
        """
        return {
            f"{code.co_qualname} (line {code.co_firstlineno})": types.FunctionType(
                code, namespace, closure=tuple(types.CellType() for _ in code.co_freevars)
            )
            for key, (code, namespace) in self._functions.items()
            if key not in self._reached and is_own(code.co_filename)
        }

    @property
    def of_libraries(self) -> list[Function]:
        return [function for function in self._functions.values() if not is_own(function.file)]

    def asks(self, words: Collection[str]) -> bool:
        """Whether any of it, a library's included, mentions one of the words."""
        return any(not function.words.isdisjoint(words) for function in self._functions.values())

    def own_questions(self, words: Collection[str]) -> dict[str, Frame]:
        """The first place at which the user's own code mentions each of the words."""
        found: dict[str, Frame] = {}
        for function in self.own:
            for word, frame in function.mentions(words):
                found.setdefault(word, frame)
        return found


@functools.lru_cache(maxsize=64)
def _compiled(file: str, text: str) -> types.CodeType | None:
    try:
        return compile(text.removeprefix("\ufeff"), file, "exec", dont_inherit=True)
    except (SyntaxError, ValueError):
        return None
