"""Importing one Python file, with some of its constants overridden."""

from __future__ import annotations

import ast
import copy
import importlib
import io
import linecache
import os
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from structeq.errors import LoadError
from structeq.programs.loading.dumps import run_as_inductors
from structeq.programs.loading.environment import Environment
from structeq.programs.loading.overrides import Source, assigned_by
from structeq.programs.program import running_users_code
from structeq.runtime.source import short_path


def existing_file(path: str | os.PathLike[str]) -> Path:
    file = Path(os.path.abspath(path))
    if not file.is_file():
        problem = "is a folder, not a file" if file.is_dir() else "does not exist"
        raise LoadError(f"{os.fspath(path)} {problem}", fix="give the path of a Python file or a .pt2 archive")
    return file


class Script:
    """A parsed file that has not run yet."""

    def __init__(self, path: Path, text: str | None = None) -> None:
        """`text` stands in for what the file holds, also for whatever reads its source, as Triton does."""
        self.path, self.text = path, text
        linecache.cache.pop(str(path), None)
        if text is not None:
            linecache.cache[str(path)] = len(text), None, io.StringIO(text).readlines(), str(path)
        try:
            self.tree = ast.parse(path.read_bytes() if text is None else text, str(path))
        except SyntaxError as error:
            place = f"{short_path(str(path))}:{error.lineno or 1}: {(error.text or '').strip()}".rstrip(": ")
            raise LoadError(f"syntax error: {error.msg}", where=place, fix="make it a valid Python file") from error
        except (OSError, ValueError) as error:
            raise LoadError(f"{path} cannot be read: {error}", fix="give a readable Python source file") from error
        self.root = path.parent
        while (self.root / "__init__.py").is_file() and self.root.name.isidentifier():
            self.root = self.root.parent

    @property
    def source(self) -> Source:
        return Source(self.path, self.tree)

    @property
    def folders(self) -> list[str]:
        """From which it imports."""
        return list(dict.fromkeys([str(self.path.parent), str(self.root)]))

    @property
    def constants(self) -> set[str]:
        return self.source.constants

    @property
    def literals(self) -> list[str]:
        """The constants whose value names no other."""
        assignments = (statement for statement in self.tree.body if isinstance(statement, ast.Assign | ast.AnnAssign))
        nodes = ([node for node in ast.walk(statement) if isinstance(node, ast.Name)] for statement in assignments)
        return [node.id for names in nodes if all(isinstance(n.ctx, ast.Store) for n in names) for node in names]

    def literal(self, name: str) -> Any:
        """The constant's value, if one plain assignment gives it one that names nothing else, as `1 << 20` does."""
        values = [getattr(statement, "value", None) for statement in self.tree.body if name in assigned_by(statement)]
        if len(values) != 1 or values[0] is None or any(isinstance(part, ast.Name) for part in ast.walk(values[0])):
            return None
        try:
            return eval(compile(ast.Expression(values[0]), str(self.path), "eval"), {})
        except Exception:  # running the file will report it
            return None

    def up_to(self, name: str) -> Script:
        """The script as far as its last assignment of the constant. All of it, if there is none."""
        ends = [place + 1 for place, statement in enumerate(self.tree.body) if name in assigned_by(statement)]
        shorter = copy.copy(self)
        shorter.tree = ast.Module(self.tree.body[: max(ends, default=None)], [])
        return shorter

    def defines(self, function: str) -> bool:
        return any(isinstance(node, ast.FunctionDef) and node.name == function for node in ast.walk(self.tree))

    def run(self, environment: Environment) -> ModuleType:
        package = ".".join(self.path.parent.relative_to(self.root).parts)
        name = f"{package}.{self.path.stem}" if package else self.path.stem
        with environment.importing(), running_users_code(f"importing {short_path(str(self.path))}"):
            if package:
                environment.before_import(package)
                importlib.import_module(package)
                environment.imported(package)
            environment.before_import(name)
            taken = sys.modules.get(name)
            is_loaded = environment.modules.get(name) is taken and getattr(taken, "__file__", None) == str(self.path)
            if taken is not None and is_loaded:
                environment.imported(name)
                return taken
            if taken is not None or name in sys.stdlib_module_names:
                name = f"{name}_{len(environment.modules)}"
            module = ModuleType(name)
            vars(module).update({"__file__": str(self.path), "__package__": package})
            sys.modules[name] = environment.modules[name] = module
            with environment.importing_own(name), run_as_inductors(module):
                environment.constants.run(module, self.tree)
        return module
