"""Reading Triton's IR from its text, since the bindings do not give the values of constants."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

_DTYPES = {
    **{"i1": torch.bool, "i8": torch.int8, "i16": torch.int16, "i32": torch.int32, "i64": torch.int64},
    **{"f16": torch.float16, "bf16": torch.bfloat16, "f32": torch.float32, "f64": torch.float64},
    **{"f8E4M3FN": torch.float8_e4m3fn, "f8E5M2": torch.float8_e5m2},
}
BARRIERS = frozenset({"gpu.barrier", "ttg.barrier"})
_NAME = r"%[\w$.\-]+(?:#\d+)?"
_STATEMENT = re.compile(r'(?:(%[^=]*?) = )?"?([a-z_]+\.[\w.]+)"?(.*)')
_TYPE = re.compile(r"(?:tensor<((?:\d+x)*)|(?<!\w))(?:!tt\.ptr<)?(i\d+|b?f\d+\w*)")


class Place(NamedTuple):
    file: str
    line: int
    column: int


class Type(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype | None  # of the elements, or of what they point to


@dataclass
class BasicBlock:
    parameters: list[str] = field(default_factory=list)
    ops: list[Op] = field(default_factory=list)


Body = dict[str, BasicBlock]
"""By label. The first block is the entry."""


@dataclass
class Op:
    name: str
    results: list[str]
    text: str  # the operands and attributes
    types: list[Type] = field(default_factory=list)  # as printed, so the result's is last
    places: list[Place] = field(default_factory=list)  # innermost first
    regions: list[Body] = field(default_factory=list)

    @property
    def operands(self) -> list[str]:
        return names_in(self.text)

    @property
    def word(self) -> str:
        """What stands before the operands: a predicate, an axis, or the kind of an atomic."""
        return self.text.split(",")[0].strip()

    def attribute(self, name: str) -> str | None:
        found = re.search(rf'\b{name} = "?([\w\-]+)', self.text)
        return found[1] if found else None


def names_in(text: str) -> list[str]:
    return re.findall(_NAME, text)


def ops_in(region: Body) -> Iterator[Op]:
    for op in (op for block in region.values() for op in block.ops):
        yield op
        for inner in op.regions:
            yield from ops_in(inner)


def locations_in(module: str) -> dict[str, str]:
    return dict(re.findall(r"^(#loc\d*) = loc\((.*)\)$", module, re.MULTILINE))


def parse(module: str, kernel: str) -> Body:
    """The body of a function, in a module whose calls are all inlined."""
    locations = locations_in(module)
    lines = iter(line.strip() for line in module.splitlines())
    header = next(line for line in lines if line.startswith(f"tt.func public @{kernel}(") or "tt.func public" in line)
    return _region(lines, re.findall(rf"({_NAME}):", header), locations)[0]


def _region(lines: Iterator[str], parameters: list[str], locations: dict[str, str]) -> tuple[Body, str]:
    """Also returns the line that closes it."""
    region, block = {}, BasicBlock(parameters)
    for line in lines:
        if line.startswith("}"):
            break
        if line.startswith("^"):
            block = region[re.split(r"[(:]", line)[0]] = BasicBlock(re.findall(rf"({_NAME}):", line))
        else:
            region = region or {"entry": block}
            block.ops.append(_op(line, lines, locations))
    return region or {"entry": block}, line


def _op(line: str, lines: Iterator[str], locations: dict[str, str]) -> Op:
    found = _STATEMENT.fullmatch(line)
    assert found is not None, line
    text, ending, regions = found[3], found[3], []
    while ending.endswith("{"):
        region, ending = _region(lines, [], locations)
        regions.append(region)
    body, _, location = ending.rpartition(" loc(")
    if not regions:
        text = body if " : " not in body else body.rpartition(" : ")[0]
    types = [
        Type(tuple(map(int, shape.split("x")[:-1])), _DTYPES.get(name)) for shape, name in _TYPE.findall(_types(body))
    ]
    return Op(found[2], _results(found[1] or ""), text, types, places_of(location, locations), regions)


def _types(body: str) -> str:
    return body.rpartition(" : ")[2] if " : " in body else ""


def _results(text: str) -> list[str]:
    results = []
    for name, _, count in (part.strip().partition(":") for part in text.split(",") if part):
        results += [f"{name}#{number}" for number in range(int(count))] if count else [name]
    return results


def places_of(location: str, locations: dict[str, str]) -> list[Place]:
    places = []
    for file, line, column, reference in re.findall(r'"((?:[^"\\]|\\.)*)":(\d+):(\d+)|(#loc\d*)', location):
        if reference:
            places += places_of(locations.get(reference, ""), locations)
        else:
            escaped = re.sub(rb"\\([0-9A-F]{2})", lambda code: bytes([int(code[1], 16)]), file.encode())
            places.append(Place(escaped.decode(errors="replace").replace("\\\\", "\\"), int(line), int(column)))
    return places
