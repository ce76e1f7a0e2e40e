"""Inline assembly that is straight-line arithmetic on float32, as a function of tensors."""

from __future__ import annotations

import operator
import re
import struct
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from structeq.errors import CaptureError

_FUNCTIONS: dict[str, Callable[..., torch.Tensor]] = {
    **{name: getattr(torch, name) for name in ("neg", "abs", "add", "sub", "mul", "div")},
    **{name: getattr(torch, name) for name in ("sqrt", "rsqrt", "tanh", "sin", "cos")},
    **{f"setp.{name}": getattr(operator, name) for name in ("lt", "le", "gt", "ge", "eq")},
    **{"ex2": torch.exp2, "lg2": torch.log2, "rcp": torch.reciprocal, "min": torch.minimum, "max": torch.maximum},
    "mov": lambda value: value,
    "fma": lambda a, b, c: a * b + c,
    "selp": lambda chosen, other, condition: torch.where(condition, chosen, other),
}
_ARITIES = {**dict.fromkeys(("add", "sub", "mul", "div", "min", "max", "setp"), 2), "fma": 3, "selp": 3}
_CONSTRAINTS = re.compile(r"=[rf](,[rf])+")
_NOISE = re.compile(r"//[^\n]*|[{}]")
_INSTRUCTION = re.compile(
    r"(?:@(?P<negation>!?)(?P<predicate>\w+)\s+)?"
    r"(?P<name>setp\.\w+|\w+)(?:\.(?:approx|full|rn))?(?:\.ftz)?\.f32\s+(?P<operands>.+)",
    re.DOTALL,
)
_DECIMAL = re.compile(r"-?\d+\.\d*([eE][-+]?\d+)?")
_BITS = re.compile(r"0[fF]([0-9a-fA-F]{8})")
_MAX_PREDICATES = 6


class _Instruction(NamedTuple):
    function: Callable[..., torch.Tensor]
    target: str
    sources: list[str]
    predicate: str | None
    runs_if: bool


def result_of(assembly: str, constraints: str, operands: Sequence[torch.Tensor]) -> torch.Tensor:
    """For one element at a time, and one result."""
    if not _CONSTRAINTS.fullmatch(constraints.replace(" ", "")):
        raise CaptureError(f"it uses inline assembly with the constraints {constraints}")
    statements = [statement.strip() for statement in _NOISE.sub(" ", assembly).split(";")]
    declared = [name for own in statements if own.startswith(".reg") for name in re.findall(r"(?<![.\w])\w+", own)]
    instructions = [_parsed(own) for own in statements if own and not own.startswith(".reg")]
    if len(set(declared)) < len(declared) or sum(own.startswith("setp") for own in statements) > _MAX_PREDICATES:
        raise CaptureError("it uses inline assembly that declares a register twice, or has many predicates")
    return _run(instructions, {f"${number}": operand for number, operand in enumerate(operands, 1)}, {})


def _parsed(statement: str) -> _Instruction:
    found = _INSTRUCTION.fullmatch(statement)
    if found is None or found["name"] not in _FUNCTIONS:
        raise CaptureError(f"it uses inline assembly: `{statement}`")
    target, *sources = (operand.strip() for operand in found["operands"].split(","))
    if re.fullmatch(r"\$[1-9]\d*", target) or len(sources) != _ARITIES.get(found["name"].partition(".")[0], 1):
        raise CaptureError(f"its inline assembly writes to an input, or has a wrong count of operands: `{statement}`")
    return _Instruction(_FUNCTIONS[found["name"]], target, sources, found["predicate"], not found["negation"])


def _run(
    instructions: Sequence[_Instruction], registers: dict[str, torch.Tensor], truths: dict[str, bool]
) -> torch.Tensor:
    """Both values of a predicate are followed, from the first instruction that depends on it."""
    registers, truths = dict(registers), dict(truths)
    for position, (function, target, sources, predicate, runs_if) in enumerate(instructions):
        if predicate is not None and predicate not in truths:
            sides = (_run(instructions[position:], registers, truths | {predicate: holds}) for holds in (True, False))
            return torch.where(_value(predicate, registers), next(sides), next(sides))
        if predicate is None or truths[predicate] == runs_if:
            registers[target] = function(*(_value(source, registers) for source in sources))
            truths.pop(target, None)
    return _value("$0", registers)


def _value(operand: str, registers: dict[str, torch.Tensor]) -> torch.Tensor:
    if operand in registers:
        return registers[operand]
    if bits := _BITS.fullmatch(operand):
        return torch.full((), struct.unpack(">f", bytes.fromhex(bits[1]))[0], dtype=torch.float32)
    if _DECIMAL.fullmatch(operand):
        return torch.full((), float(operand), dtype=torch.float32)
    raise CaptureError(f"its inline assembly reads `{operand}`, which has no value")
