"""Reading Triton's IR from its text, since the bindings do not give the values of constants.

No other file looks at that text. MLIR prints one op to a line, and continues an op after each of its regions:

    %sum = "tt.reduce"(%x) <{axis = 0 : i32}> ({
    ^bb0(%a: f32 loc(#loc1), %b: f32 loc(#loc1)):
      ...
    }) {allocation.offset = 0 : i32} : (tensor<16xf32>) -> f32 loc(#loc2)
"""

from __future__ import annotations

import re
from typing import Any

import numpy as np
import torch

from structeq.frontends.triton.ttir import Attributes, BasicBlock, Body, Jump, Module, Op, Place, Type, entry_of

_DTYPES = {
    "i1": torch.bool,
    "i8": torch.int8,
    "i16": torch.int16,
    "i32": torch.int32,
    "i64": torch.int64,
    "f8E4M3FN": torch.float8_e4m3fn,
    "f8E5M2": torch.float8_e5m2,
    "f16": torch.float16,
    "bf16": torch.bfloat16,
    "f32": torch.float32,
    "f64": torch.float64,
}
_BOOLEANS = {"true": True, "false": False}

_STRING = r'"(?:[^"\\]|\\.)*"'
_VALUE = r"%[\w$.\-]+(?:\#\d+)?"
_STATEMENT = re.compile(r'(?:(?P<results>%[^=]*?) = )?"?(?P<name>[a-z_]+\.[\w.]+)"?(?P<rest>.*)')
_PARAMETER = re.compile(rf"({_VALUE})(?::| =) ")
_PUNCTUATION = re.compile(rf"{_STRING}|[({{]|[)}}]| : ")
_TOKEN = re.compile(
    rf"""(?P<operand>{_VALUE})
    | (?P<label>\^\w+) (?:\((?P<passed>[^)]*)\))?
    | (?P<key>[\w.]+|{_STRING}) \ =\  (?P<value>{_STRING} | \[[^]]*\] | [\w#.+\-]+(?:<[^>]*>)?) (?:\ :\ [^,}}]*)?
    | {_STRING}
    | (?<![\w.]) (?P<keyword>[a-z_][\w.]*)""",
    re.VERBOSE,
)
_TYPE = re.compile(
    r"""(?: tensor<(?P<shape>(?:\d+x)*) | (?<!\w) )
    (?P<pointer>!tt\.ptr<)? (?P<element>i\d+|b?f\d+\w*) (?(pointer)[^>]*>)
    (?:,\ (?P<layout>\#[\w.]+))?""",
    re.VERBOSE,
)
_INTEGERS = re.compile(r"(?:\[|array<i\d+:?)([\d, \-]*)[\]>]")
_LITERAL = re.compile(r"(?:^| )(?:dense<)?(true|false|0x[0-9A-F]+|-?\d[\d.eE+\-]*)>?$")
_PLACE = re.compile(rf"({_STRING}):(\d+):(\d+)|(#loc\d*)")
_LOCATION_ALIAS = re.compile(r"^(#loc\d*) = loc\((.*)\)$", re.MULTILINE)
_BLOCKED_ALIAS = re.compile(r"^(#\w+) = #ttg\.blocked<\{(.*)\}>$", re.MULTILINE)


def parse(text: str) -> Module:
    """A module, before or after it is laid out for a GPU."""
    layouts = {name: _attributes(fields) for name, fields in _BLOCKED_ALIAS.findall(text)}
    return Module(_Reader(text).functions(), layouts)


class _Reader:
    def __init__(self, text: str) -> None:
        self._lines = (line.strip() for line in text.splitlines())
        self._locations: dict[str, str] = dict(_LOCATION_ALIAS.findall(text))

    def functions(self) -> list[Op]:
        next(line for line in self._lines if line.startswith("module"))
        region, _ = self._region([])
        return entry_of(region).ops

    def _region(self, parameters: list[str]) -> tuple[Body, str]:
        """Also returns what follows its closing bracket."""
        region: Body = {}
        block = BasicBlock(parameters)
        for line in self._lines:
            if line.startswith("}"):
                return region or {"entry": block}, line.lstrip("})")
            if line.startswith("^"):
                block = region[re.split(r"[(:]", line)[0]] = BasicBlock(_PARAMETER.findall(line))
            elif statement := _STATEMENT.fullmatch(line):
                region = region or {"entry": block}
                block.ops.append(Op(statement["name"], _results(statement["results"] or "")))
                self._continue(block.ops[-1], statement["rest"])
            elif line:  # `ttg.warp_specialize` opens each of its regions on a line of its own
                self._continue(block.ops[-1], line)
        raise ValueError("Triton's IR ends inside a region")

    def _continue(self, op: Op, text: str) -> None:
        """Read the rest of a line into the op, and any regions that it opens."""
        while text.endswith("{"):
            if op.name == "scf.for":
                results = _split_signature(_PARAMETER.sub("", text))[0].partition(" -> ")[2]
                op.attributes["carried"] = [_type(found) for found in _TYPE.finditer(results)]
            _read_tokens(op, _split_signature(_PARAMETER.sub("", text))[0])
            region, text = self._region(_PARAMETER.findall(text))
            op.regions.append(region)
        if " loc(" in text:
            text, _, location = text.rpartition(" loc(")
            op.places = self._places(location)
        text, signature = _split_signature(text)
        op.types = [_type(found) for found in _TYPE.finditer(signature)]
        _read_tokens(op, text)
        if op.name == "tt.elementwise_inline_asm" and (assembly := re.search(_STRING, text)):
            op.attributes["assembly"] = _string(assembly[0])
        if op.name == "arith.constant":
            op.attributes["value"] = _constant(text, op.types[-1].dtype if op.types else None)

    def _places(self, location: str) -> list[Place]:
        places = []
        for file, line, column, alias in _PLACE.findall(location):
            if alias:
                places += self._places(self._locations.get(alias, ""))
            else:
                places.append(Place(_string(file), int(line), int(column)))
        return places


def _results(text: str) -> list[str]:
    """`%pair:2` defines `%pair#0` and `%pair#1`."""
    results = []
    for name, count in re.findall(rf"({_VALUE})(?::(\d+))?", text):
        results += [f"{name}#{number}" for number in range(int(count))] if count else [name]
    return results


def _split_signature(text: str) -> tuple[str, str]:
    """The types follow the last colon that is outside all brackets."""
    depth, parts = 0, (text, "")
    for found in _PUNCTUATION.finditer(text):
        if found[0] in ("(", "{"):
            depth += 1
        elif found[0] in (")", "}"):
            depth -= 1
        elif found[0] == " : " and depth == 0:
            parts = text[: found.start()], text[found.end() :]
    return parts


def _read_tokens(op: Op, text: str) -> None:
    op.attributes |= _attributes(text)
    for token in _TOKEN.finditer(text):
        if token["operand"]:
            op.operands.append(token["operand"])
        elif token["label"]:
            op.jumps.append(Jump(token["label"], re.findall(_VALUE, token["passed"] or "")))
            op.operands += op.jumps[-1].arguments
        elif token["keyword"]:
            op.keywords.append(token["keyword"])


def _attributes(text: str) -> Attributes:
    return {token["key"].strip('"'): _attribute(token["value"]) for token in _TOKEN.finditer(text) if token["key"]}


def _attribute(text: str) -> Any:
    if text.startswith('"'):
        return _string(text)
    if text.removeprefix("-").isdecimal():
        return int(text)
    if integers := _INTEGERS.fullmatch(text):
        return tuple(map(int, integers[1].replace(",", " ").split()))
    return _BOOLEANS.get(text, text)


def _string(quoted: str) -> str:
    """MLIR escapes a backslash with another, and any other byte as two hexadecimal digits."""

    def unescaped(escape: re.Match[bytes]) -> bytes:
        return b"\\" if escape[1] == b"\\" else bytes([int(escape[1], 16)])

    return re.sub(rb"\\(\\|[0-9A-F]{2})", unescaped, quoted[1:-1].encode()).decode(errors="replace")


def _type(found: re.Match[str]) -> Type:
    shape = tuple(map(int, (found["shape"] or "").split("x")[:-1]))
    return Type(shape, _DTYPES.get(found["element"]), bool(found["pointer"]), found["layout"])


def _constant(text: str, dtype: torch.dtype | None) -> bool | int | float | None:
    """None if its lanes differ, or torch does not have its type."""
    found = _LITERAL.search(text)
    if found is None:
        return None
    literal = found[1]
    if literal in _BOOLEANS:
        return _BOOLEANS[literal]
    if dtype is None:
        return None
    if not dtype.is_floating_point:
        return int(literal)
    if literal.startswith("0x"):  # its bits
        bits = bytearray(int(literal, 16).to_bytes(dtype.itemsize, "little"))
        literal = repr(torch.frombuffer(bits, dtype=dtype).item())
    return float(str(np.float32(literal))) if dtype == torch.float32 else float(literal)  # its shortest spelling
