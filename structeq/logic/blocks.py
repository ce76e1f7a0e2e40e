"""The block form: scalar formulas in index notation, shared by both programs.

A block stands for one box of a tensor. Its indices are numbered: first those of `sizes`, then those of `inner`,
which it reduces over. An operand is a block together with the indices that it is given.

| op | meaning |
| --- | --- |
| `leaf` | a box of a variable or table; `attr` is (source, box, part) |
| `const`, `affine` | an exact number; `offset + sum(stride * index)` |
| `lowest` | a number below all others, which stands for a masked entry inside a maximum |
| `add`, `mul`, `pow`, `fn`, `where`, `gt`, `eq`, `not`, `and`, `or` | as named |
| `maximum`, `greatest` | the same function: the first is split into cases, the second is kept whole |
| `sum`, `max`, `any` | reductions; `sum` multiplies its operands |
| `call`, `result`, `row` | uninterpreted: a call on whole tensors, a box of its result, a function of a row |
| `require` | its first operand, which is undefined unless the second meets the condition in `attr` |
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import AbstractContextManager
from fractions import Fraction
from typing import Any, NamedTuple

from structeq.ir import intervals
from structeq.ir.graph import Position
from structeq.ir.intervals import ANY, UNIT, Interval
from structeq.ir.primitives import NOWHERE_CONSTANT, PRIMITIVES, Result
from structeq.logic.literals import Exact, exact
from structeq.runtime.patching import patched

REAL, INTEGER, BOOLEAN = range(3)
UNINTERPRETED = frozenset({"leaf", "result", "call", "row"})

_COMMUTATIVE = frozenset({"add", "mul", "sum", "and", "or", "eq", "greatest"})
_LOGICAL = frozenset({"gt", "eq", "not", "and", "or", "any"})


class Traits(NamedTuple):
    """What is known of an uninterpreted value."""

    kind: int = REAL
    range: Interval = ANY


class Block:
    __slots__ = (
        "attr",
        "continuous",
        "inner",
        "kind",
        "may_be_constant",
        "may_be_huge",
        "may_be_nan",
        "may_be_undefined",
        "op",
        "operands",
        "range",
        "serial",
        "sizes",
        "varies",
    )

    kind: int
    range: Interval
    varies: bool
    continuous: bool  # it depends on a real input
    may_be_huge: bool  # it may hold a constant so large that everything beside it vanishes
    may_be_nan: bool  # it comes from an op with no rule, which may give an infinity or NaN
    may_be_undefined: bool  # some `require` lies beneath it
    may_be_constant: bool  # a guess that it is constant on whole regions of inputs, where samples agree by chance

    def __init__(
        self, op: str, attr: Any, sizes: tuple[int, ...], inner: tuple[int, ...], operands: tuple[Ref, ...], serial: int
    ) -> None:
        self.op, self.attr, self.operands = op, attr, operands
        self.sizes, self.inner, self.serial = sizes, inner, serial

    def __repr__(self) -> str:
        return f"<{self.op}#{self.serial}{list(self.sizes)}>"


Ref = tuple[Block, tuple[int, ...]]


def is_opaque(block: Block) -> bool:
    """Whether a lemma must take it for an unknown. A ranking of one whole row of numbers can be opened."""
    if block.op != "row":
        return block.op in UNINTERPRETED
    if block.attr[1] != (True,) or len(block.inner) != 1:
        return True
    places, scores = block.operands[1][0], block.operands[2][0]
    return places.attr != (0, (1,)) or scores.may_be_nan


def whole(block: Block) -> Ref:
    return block, tuple(range(len(block.sizes)))


def renamed(ref: Ref, names: Sequence[int]) -> Ref:
    return ref[0], tuple([names[var] for var in ref[1]])


def blocks_under(roots: Iterable[Block], known: Any = ()) -> list[Block]:
    """The roots and their operands, oldest first, short of those that are in `known`."""
    seen = {root for root in roots if root not in known}
    pending = list(seen)
    while pending:
        for operand, _ in pending.pop().operands:
            if operand not in seen and operand not in known:
                seen.add(operand)
                pending.append(operand)
    return sorted(seen, key=operator.attrgetter("serial"))


def _serial_of(ref: Ref) -> tuple[int, tuple[int, ...]]:
    return ref[0].serial, ref[1]


class Blocks:
    """Makes blocks, one for each formula. `simplify` may give a simpler form of a condition on integers alone."""

    def __init__(self, simplify: Callable[[Blocks, Block], Ref | None] | None = None) -> None:
        self._simplify = simplify
        self._known: dict[Any, Block] = {}
        self._simpler: dict[Block, Ref | None] = {}
        self._nonzero: dict[Block, Ref] = {}
        self._substitutions: dict[tuple[Block, Ref], dict[Block, Ref]] = {}
        self._serials = itertools.count()
        self.zero, self.one, self.minus_one = (self.constant(exact(value)) for value in (0, 1, -1))
        self.lowest = self.leaf("lowest", None, ())

    def leaf(self, op: str, attr: Any, sizes: tuple[int, ...], operands: tuple[Ref, ...] = ()) -> Ref:
        return whole(self._intern(op, attr, sizes, (), operands))

    def constant(self, value: Exact) -> Ref:
        return self.leaf("const", value, ())

    def number(self, value: int | Fraction) -> Ref:
        return self.constant(exact(value))

    def make(self, op: str, attr: Any, operands: Sequence[Ref], bound: Collection[int] = ()) -> Ref:
        if op in _COMMUTATIVE:
            operands = sorted(operands, key=_serial_of)
        sizes: dict[int, int] = {}
        for block, args in operands:
            sizes.update(zip(args, block.sizes))
        free = tuple([var for var in sizes if var not in bound]) if bound else tuple(sizes)
        inner = [var for var in sizes if var in bound] if bound else []
        places = {var: place for place, var in enumerate((*free, *inner))}
        edges = tuple([(block, tuple([places[var] for var in args])) for block, args in operands])
        block = self._intern(op, attr, tuple([sizes[var] for var in free]), tuple([sizes[var] for var in inner]), edges)
        is_decidable = not block.varies or (op == "any" and not block.continuous)  # as in: some key is not padding
        if op in _LOGICAL and is_decidable and not block.may_be_undefined and self._simplify:
            if block not in self._simpler:
                self._simpler[block] = self._simplify(self, block)
            if (simpler := self._simpler[block]) is not None:
                return renamed(simpler, free)
        return block, free

    def as_written(self) -> AbstractContextManager[None]:
        """Meanwhile, no condition is simplified."""
        return patched(self, _simplify=None)

    def _intern(
        self, op: str, attr: Any, sizes: tuple[int, ...], inner: tuple[int, ...], edges: tuple[Ref, ...]
    ) -> Block:
        key = (op, attr, sizes, inner, edges)
        block = self._known.get(key)
        if block is None:
            block = self._known[key] = Block(op, attr, sizes, inner, edges, next(self._serials))
            _describe(block)
        return block

    def rebuild(self, model: Block, operands: Sequence[Ref]) -> Ref:
        """The model's op on other operands, which have the model's indices."""
        op, count = model.op, len(model.sizes)
        if op == "result":
            return self.leaf(op, model.attr, model.sizes, tuple(operands))
        if not model.inner:
            return self.apply(op, model.attr, operands) if operands else whole(model)
        return self.reduce(op, model.attr, operands, dict(enumerate(model.inner, count)))

    def apply(self, op: str, attr: Any, operands: Sequence[Ref]) -> Ref:
        simplify = _SIMPLIFIERS.get(op)
        return simplify(self, *operands) if simplify else self.make(op, attr, operands)

    def reduce(self, op: str, attr: Any, operands: Sequence[Ref], bound: dict[int, int]) -> Ref:
        """`bound` gives the size of each index that is reduced over."""
        if op in ("row", "call"):
            return self.make(op, attr, operands, bound)
        if op == "sum" and len(operands) == 2 and (self.one in operands or self.zero in operands):
            operands = [self.mul(*operands)]
        used = [var for var in bound if any(var in args for _, args in operands)]
        result = self.make(op, attr, operands, used) if used else functools.reduce(self.mul, operands)
        repeats = math.prod(size for var, size in bound.items() if var not in used)
        return self.mul(result, self.number(repeats)) if op == "sum" and repeats > 1 else result

    # Arithmetic and logic, with the identities that need no algebra.

    def add(self, *terms: Ref) -> Ref:
        kept = [term for term in terms if term != self.zero]
        return self.make("add", None, kept) if len(kept) > 1 else kept[0] if kept else self.zero

    def mul(self, left: Ref, right: Ref) -> Ref:
        for first, second in ((left, right), (right, left)):
            if first == self.one:
                return second
            if first == self.zero and not second[0].may_be_undefined:
                return first
            if first == self.minus_one and (negated := self._negated(second)):
                return negated
        if left[0].op == right[0].op == "const":
            return self.constant(left[0].attr.times(right[0].attr))
        return self.make("mul", None, (left, right))

    def negative(self, value: Ref) -> Ref:
        return self.mul(self.minus_one, value)

    def _negated(self, value: Ref) -> Ref | None:
        """The `x` of `-x`."""
        block, args = value
        return renamed(block.operands[1], args) if block.op == "mul" and block.operands[0] == self.minus_one else None

    def power(self, base: Ref, exponent: int | Fraction) -> Ref:
        if base[0].op == "const" and exponent == -1 and base != self.zero:
            return self.constant(exact(1).times(base[0].attr, -1))
        return base if exponent == 1 else self.make("pow", exponent, [base])

    def where(self, condition: Ref, chosen: Ref, other: Ref) -> Ref:
        if condition in (self.one, self.zero):
            return chosen if condition == self.one else other
        if chosen == other and not condition[0].may_be_undefined:
            return chosen
        if condition[0].op == "not":
            return self.where(self.not_(condition), other, chosen)
        if self._only_skips_work(condition, chosen, other):
            return other
        return self.make("where", None, (condition, chosen, other))

    def _only_skips_work(self, condition: Ref, chosen: Ref, other: Ref) -> bool:
        """Whether this is `f(c) if s == c else f(s)`, for a real scalar `s` and a constant `c`."""
        if condition[0].op != "eq" or condition[0].sizes or condition[0].may_be_undefined:
            return False
        return any(
            constant[0].op == "const" and scalar.kind == REAL and self._substituted(other, scalar, constant) == chosen
            for (scalar, _), constant in itertools.permutations(condition[0].operands)
        )

    def _substituted(self, value: Ref, scalar: Block, constant: Ref) -> Ref:
        images = self._substitutions.setdefault((scalar, constant), {scalar: constant})
        for block in blocks_under([value[0]], images):
            operands = [renamed(images[operand], args) for operand, args in block.operands]
            if tuple(operands) == block.operands or block.op in UNINTERPRETED:
                image = whole(block)
            elif block.op == "pow":
                image = self.power(operands[0], block.attr)
            else:
                image = self.require(block.attr, *operands) if block.op == "require" else self.rebuild(block, operands)
            images[block] = whole(block) if block.may_be_nan and not image[0].may_be_nan else image  # 0 * NaN is not 0
        return renamed(images[value[0]], value[1])

    def not_(self, condition: Ref) -> Ref:
        if condition in (self.one, self.zero):
            return self.zero if condition == self.one else self.one
        if condition[0].op == "not":
            return renamed(condition[0].operands[0], condition[1])
        return self.make("not", None, [condition])

    def and_(self, *conditions: Ref) -> Ref:
        return self._junction("and", conditions, self.one, self.zero)

    def or_(self, *conditions: Ref) -> Ref:
        return self._junction("or", conditions, self.zero, self.one)

    def _junction(self, op: str, conditions: Sequence[Ref], neutral: Ref, decisive: Ref) -> Ref:
        if decisive in conditions and not any(block.may_be_undefined for block, _ in conditions):
            return decisive
        kept = [condition for condition in dict.fromkeys(conditions) if condition != neutral]
        return self.make(op, None, kept) if len(kept) > 1 else kept[0] if kept else neutral

    def greater(self, left: Ref, right: Ref) -> Ref:
        if any(negated and negated[0].op in ("max", "greatest") for negated in map(self._negated, (left, right))):
            left, right = self.negative(right), self.negative(left)  # a minimum is compared as the maximum that it is
        gap = intervals.plus(left[0].range, right[0].range.negated())
        if (gap.is_positive or gap.high <= 0) and not (left[0].may_be_undefined or right[0].may_be_undefined):
            return self.one if gap.is_positive else self.zero
        return self.make("gt", None, (left, right))

    def equal(self, left: Ref, right: Ref) -> Ref:
        if left == right and not (left[0].may_be_undefined or left[0].may_be_nan):
            return self.one
        gap = intervals.plus(left[0].range, right[0].range.negated())
        if (gap.is_positive or gap.is_negative) and not (left[0].may_be_undefined or right[0].may_be_undefined):
            return self.zero
        return self.make("eq", None, (left, right))

    # Definedness.

    def require(self, condition: str, value: Ref, subject: Ref) -> Ref:
        if self.holds(condition, subject) == self.one:
            return value
        return self.make("require", condition, (value, subject))

    def holds(self, condition: str, subject: Ref) -> Ref:
        """When the subject, if it is defined, is `nonzero`, `nonnegative`, `true`, or `finite` where it is true."""
        if condition in ("true", "finite"):
            return subject
        if condition == "nonnegative":
            return self.one if subject[0].range.low >= 0 else self.not_(self.greater(self.zero, subject))
        return self._is_nonzero(subject)

    def _is_nonzero(self, ref: Ref, depth: int = 0) -> Ref:
        block = ref[0]
        if block.range.is_positive or block.range.is_negative:
            return self.one
        if block not in self._nonzero:
            self._nonzero[block] = self._support(block, depth)
            if self._nonzero[block] == self.one and block.range.low == 0:
                block.range = block.range._replace(open_low=True)
        return renamed(self._nonzero[block], ref[1])

    def _support(self, block: Block, depth: int) -> Ref:
        """A sum of terms that are not negative is nonzero where one of them is: a softmax's, where a key is visible."""
        op, operands = block.op, block.operands
        if block.kind == BOOLEAN:
            return whole(block)
        has_one_sign = op in ("add", "sum") and all(operand.range.low >= 0 for operand, _ in operands)
        if depth > 100 or not (has_one_sign or op in ("mul", "pow", "where", "require")):
            return self.not_(self.equal(whole(block), self.zero))
        if op == "where":
            return self.where(operands[0], *(self._is_nonzero(operand, depth + 1) for operand in operands[1:]))
        parts = [self._is_nonzero(operand, depth + 1) for operand in (operands[:1] if op == "require" else operands)]
        if op == "pow" and block.attr < 0:
            return self.one
        joined = self.or_(*parts) if op == "add" else self.and_(*parts)
        return self.reduce("any", None, [joined], dict(enumerate(block.inner, len(block.sizes))))


_SIMPLIFIERS: dict[str, Callable[..., Ref]] = {
    "add": Blocks.add,
    "mul": Blocks.mul,
    "where": Blocks.where,
    "not": Blocks.not_,
    "and": Blocks.and_,
    "or": Blocks.or_,
    "gt": Blocks.greater,
    "eq": Blocks.equal,
}


def _describe(block: Block) -> None:
    op, operands = block.op, [operand for operand, _ in block.operands]
    block.varies = op in UNINTERPRETED or any(operand.varies for operand in operands)
    block.may_be_undefined = op == "require" or any(operand.may_be_undefined for operand in operands)
    values = operands[1:] if op == "where" else operands[:1] if op == "require" else operands
    block.kind, block.range = _kind_and_range(block, values)
    block.continuous = block.kind == REAL if op == "leaf" else any(operand.continuous for operand in operands)
    if op == "result":
        block.may_be_nan = block.kind == REAL and not isinstance(operands[0].attr[0].function, Position)
    else:
        block.may_be_nan = block.kind == REAL and any(operand.may_be_nan for operand in values)
    if op == "const":
        block.may_be_huge = abs(float(block.attr)) >= 1e30
    else:
        block.may_be_huge = (
            block.kind != BOOLEAN and block.attr != "exp" and any(operand.may_be_huge for operand in values)
        )
    if op == "leaf":
        block.may_be_constant = block.kind != REAL
    elif op in ("add", "mul", "sum", "pow", "require") or (op == "fn" and block.attr in NOWHERE_CONSTANT):
        constant = [operand.may_be_constant for operand in values if operand.varies]
        # sqrt(x * x) is x on a half-line
        is_a_magnitude = op == "pow" and block.attr.denominator != 1 and not operands[0].range.is_positive
        block.may_be_constant = all(constant) if op == "add" else any(constant) or is_a_magnitude
    else:
        block.may_be_constant = True


def _kind_and_range(block: Block, values: list[Block]) -> Traits:
    op, attr = block.op, block.attr
    if op in _LOGICAL:
        return Traits(BOOLEAN, UNIT)
    if op in ("leaf", "result", "row") or (op == "fn" and isinstance(attr, tuple)):
        traits: Traits = attr[-1]
        return traits
    if op == "const":
        is_integer = not attr.symbols and attr.rational.denominator == 1
        value = attr.rational.numerator if is_integer else attr.rational
        bounds = intervals.near(float(attr)) if attr.symbols else intervals.point(value)
        return Traits(REAL if not is_integer else BOOLEAN if value in (0, 1) else INTEGER, bounds)
    if op == "affine":
        reaches = [(size - 1) * stride for size, stride in zip(block.sizes, attr[1])]
        return Traits(
            INTEGER, Interval(attr[0] + sum(min(r, 0) for r in reaches), attr[0] + sum(max(r, 0) for r in reaches))
        )
    if op in ("lowest", "call"):
        return Traits()
    ranges, kind = [value.range for value in values], min([value.kind for value in values])
    if op == "pow":
        return Traits(
            min(kind, INTEGER) if attr > 0 and attr.denominator == 1 else REAL, intervals.power(ranges[0], attr)
        )
    if op == "fn":
        if attr == "floordiv":
            quotient = intervals.times(ranges[0], intervals.power(ranges[1], -1))
            return Traits(INTEGER, intervals.floor(quotient))
        primitive = PRIMITIVES[attr]
        is_integer = primitive.gives_whole_numbers or (primitive.result is Result.OPERAND and kind != REAL)
        return Traits(INTEGER if is_integer else REAL, primitive.image(ranges[0]))
    if op in ("mul", "sum"):
        is_square = len(values) == 2 and block.operands[0] == block.operands[1]
        product = intervals.power(ranges[0], 2) if is_square else functools.reduce(intervals.times, ranges)
        if op == "mul":
            return Traits(kind, product)
        return Traits(min(kind, INTEGER), intervals.times(product, intervals.point(math.prod(block.inner))))
    if op == "add":
        return Traits(min(kind, INTEGER), functools.reduce(intervals.plus, ranges))
    return Traits(kind, functools.reduce(intervals.either if op == "where" else intervals.larger, ranges))
