"""A maximum or a minimum that is spelled as a comparison and a selection, read as the one op that it is."""

from __future__ import annotations

from structeq.frontends.triton.ttir import Body, Op

_OF_FLOATS = {"ogt": "arith.maximumf", "olt": "arith.minimumf"}
_OF_INTEGERS = {"sgt": "arith.maxsi", "slt": "arith.minsi"}


def name_extremes(region: Body, outer: dict[str, Op] | None = None, combines: bool = False) -> None:
    """Integers stay as they are, except in a combining function. Two regions may use one name for two values."""
    made = dict(outer or {})
    for op in (op for block in region.values() for op in block.ops):
        if op.name == "arith.select" and (name := _extreme_of(op, made, combines)):
            op.name, op.operands, op.types = name, op.operands[1:], op.types[-1:]
        for inner in op.regions:
            name_extremes(inner, made, op.name in ("tt.reduce", "tt.scan"))
        made |= dict.fromkeys(op.results, op)


def _extreme_of(select: Op, made: dict[str, Op], combines: bool) -> str | None:
    """`a if a > b else b` gives a NaN in `b`. It is a maximum if `a` is no NaN, or is taken when it is one."""
    condition, first, second = select.operands
    if (test := made.get(condition)) is None:
        return None
    source = made.get(first)
    takes_nan = source is not None and source.name == "arith.constant" and _is_a_number(source)
    if test.name == "arith.ori":
        parts = [made[name] for name in test.operands if name in made]
        others = [part for part in parts if (part.name, part.word, part.operands) != ("arith.cmpf", "une", [first] * 2)]
        if (len(parts), len(others)) != (2, 1):
            return None
        test, takes_nan = others[0], True
    if test.operands != [first, second]:
        return None
    if test.name == "arith.cmpf" and takes_nan:
        return _OF_FLOATS.get(test.word)
    return _OF_INTEGERS.get(test.word) if test.name == "arith.cmpi" and combines else None


def _is_a_number(constant: Op) -> bool:
    value = constant.attributes["value"]
    return value is not None and value == value
