"""`--set`: finding the constants and the dataclass fields that files assign, and giving them other values."""

from __future__ import annotations

import ast
import copy
import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any

from structeq.errors import LoadError
from structeq.programs.loading.reach import file_of

_VALUES = "__structeq_overrides__"


@dataclass(frozen=True)
class Source:
    path: Path
    tree: ast.Module
    module: str = ""  # the name by which it is imported, unless it is one of the two files

    @functools.cached_property
    def constants(self) -> set[str]:
        return {name for statement in self.tree.body for name in assigned_by(statement)}

    @functools.cached_property
    def fields(self) -> dict[str, ast.Assign | ast.AnnAssign]:
        """The defaults in the bodies of classes, by names such as `Config.hidden`."""
        return {
            f"{cls.name}.{name}": statement
            for cls in self.tree.body
            if isinstance(cls, ast.ClassDef)
            for statement in cls.body
            if isinstance(statement, ast.Assign | ast.AnnAssign) and statement.value is not None
            for name in assigned_by(statement)
        }

    @property
    def numbers(self) -> dict[str, Any]:
        """The constants and the defaults that are written as numbers."""
        numbers = {}
        classes = {f"{cls.name}.": cls.body for cls in self.tree.body if isinstance(cls, ast.ClassDef)}
        for prefix, body in ({"": self.tree.body} | classes).items():
            for statement in body:
                if isinstance(statement, ast.Assign | ast.AnnAssign):
                    target = statement.target if isinstance(statement, ast.AnnAssign) else statement.targets[0]
                    for name, value in _assignments(target, statement.value):
                        if isinstance(name, ast.Name) and isinstance(value, ast.Constant):
                            numbers[prefix + name.id] = value.value
        return numbers

    @functools.cached_property
    def mentions(self) -> set[str]:
        kinds = {ast.Name: "id", ast.Attribute: "attr", ast.alias: "name"}
        return {getattr(node, kinds[type(node)]) for node in ast.walk(self.tree) if type(node) in kinds}


@dataclass
class Overrides:
    by_file: dict[Path, dict[str, Any]] = field(default_factory=dict)  # by names such as `N` and `Config.hidden`
    packages: set[str] = field(default_factory=set)  # of siblings, which must be imported afresh

    def run(self, module: ModuleType, tree: ast.Module | None = None) -> bool:
        """Run the module with its overrides. Without a `tree`, only if it has any. Returns whether it ran."""
        path = Path(file_of(module))
        values = self.by_file.get(path, {})
        if tree is None and not values:
            return False
        tree = ast.parse(path.read_bytes(), str(path)) if tree is None else tree
        vars(module)[_VALUES] = values
        exec(compile(_overridden(Source(path, tree), values), str(path), "exec", dont_inherit=True), vars(module))
        return True


def resolve(values: Mapping[str, Any], files: Sequence[Source], siblings: Sequence[Source]) -> Overrides:
    overrides = Overrides()
    for name, value in values.items():
        places = _places_of(name, files, siblings)
        if not places:
            known = sorted({known for source in files for known in (*source.constants, *source.fields)})
            raise LoadError(
                f"cannot set {name}: neither file, nor a sibling that they import, assigns it at module level "
                "or in the body of a class",
                fix=f"choose among {', '.join(known)}" if known else None,
            )
        for source, own_name in places:
            overrides.by_file.setdefault(source.path, {})[own_name] = value
    if any(sibling.path in overrides.by_file for sibling in siblings):
        overrides.packages = {sibling.module.partition(".")[0] for sibling in siblings}
    return overrides


def _places_of(name: str, files: Sequence[Source], siblings: Sequence[Source]) -> list[tuple[Source, str]]:
    """A name that the two files keep to themselves leaves a namesake in a sibling alone."""
    users = [source for source in files if name in source.mentions]
    sources = [*files] if users and all(name in source.constants for source in users) else [*files, *siblings]
    if places := [(source, name) for source in sources if name in source.constants]:
        return places
    for source in sources:
        module = source.module or source.path.stem
        known = (*source.constants, *source.fields)
        places += [(source, own) for own in sorted(known) if f".{module}.{own}".endswith(f".{name}")]
    return places


def siblings_of(source: Source, folders: Sequence[str], directly: bool = False) -> list[Source]:
    """The files in these folders that it imports, and unless only `directly`, those that these import."""
    found = {source.path: source}
    for importer in (pending := [source]):
        for module, path in _imported_by(importer, folders):
            if path not in found:
                try:
                    found[path] = Source(path, ast.parse(path.read_bytes()), module)
                except (SyntaxError, ValueError, OSError):  # importing it will say so
                    continue
                pending.append(found[path])
        if directly:
            break
    return pending[1:]


def _imported_by(source: Source, folders: Sequence[str]) -> Iterator[tuple[str, Path]]:
    for node in ast.walk(source.tree):
        if not isinstance(node, ast.Import | ast.ImportFrom):
            continue
        base = [node.module] if isinstance(node, ast.ImportFrom) and node.module else []
        level = getattr(node, "level", 0)
        roots = source.path.parents[level - 1 : level] if level else [Path(folder) for folder in folders]
        for alias in node.names:
            parts = ".".join([*base, alias.name]).split(".")
            for end in range(1, len(parts) + 1):
                stems = [root.joinpath(*parts[:end]) for root in roots]
                files = (file for stem in stems for file in (stem / "__init__.py", Path(f"{stem}.py")))
                if file := next(filter(Path.is_file, files), None):
                    package = [source.module.partition(".")[0] or roots[0].name] if level else []
                    yield ".".join([*package, *parts[:end]]), file


def _overridden(source: Source, values: Mapping[str, Any]) -> ast.Module:
    if values.keys() & source.fields.keys():
        source = Source(source.path, copy.deepcopy(source.tree))
    for name in values.keys() & source.fields.keys():
        _replace_default(source.fields[name], name)
    body = []
    for statement in source.tree.body:
        body.append(statement)
        for name in sorted(assigned_by(statement) & values.keys()):
            body.append(ast.copy_location(ast.Assign([ast.Name(name, ast.Store())], _value_of(name)), statement))
    return ast.fix_missing_locations(ast.Module(body, []))


def _replace_default(statement: ast.Assign | ast.AnnAssign, name: str) -> None:
    target = statement.target if isinstance(statement, ast.AnnAssign) else statement.targets[0]
    old, new = statement.value, _value_of(name)
    if isinstance(target, ast.Tuple):
        if not isinstance(old, ast.Tuple):
            raise LoadError(f"cannot set {name}, which is unpacked from a value", fix="assign it on a line of its own")
        old.elts[[ast.unparse(element) for element in target.elts].index(name.partition(".")[2])] = new
    elif isinstance(old, ast.Call) and ast.unparse(old.func) in ("field", "dataclasses.field"):
        factory = ast.parse(f"lambda: {ast.unparse(new)}", mode="eval").body
        others = [keyword for keyword in old.keywords if keyword.arg not in ("default", "default_factory")]
        is_plain = any(keyword.arg == "default" for keyword in old.keywords)
        old.keywords = [*others, ast.keyword("default", new) if is_plain else ast.keyword("default_factory", factory)]
    else:
        statement.value = new


def _assignments(target: ast.expr, value: ast.expr | None) -> list[tuple[ast.expr, ast.expr | None]]:
    if isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple):
        return list(zip(target.elts, value.elts))
    return [(target, value)]


def _value_of(name: str) -> ast.expr:
    return ast.Subscript(ast.Name(_VALUES, ast.Load()), ast.Constant(name), ast.Load())


def assigned_by(statement: ast.stmt) -> set[str]:
    if isinstance(statement, ast.If | ast.Try | ast.With):
        inner = (child for child in ast.iter_child_nodes(statement) if isinstance(child, ast.stmt))
        return {name for child in inner for name in assigned_by(child)}
    if isinstance(statement, ast.Assign):
        targets = statement.targets
    elif isinstance(statement, ast.AnnAssign):
        targets = [statement.target]
    else:
        return set()
    names = (node for target in targets for node in ast.walk(target) if isinstance(node, ast.Name))
    return {node.id for node in names if isinstance(node.ctx, ast.Store)}
