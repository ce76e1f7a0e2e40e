"""Rebuilding both programs as one graph, in order, merging each block into an earlier one that is provably equal.

A lemma says that two blocks are equal wherever both are defined. So each block carries the condition under which it may
be undefined, and only a block without one, a target, can be merged into. The search says what to merge, and the sweep
takes nothing from it but equations that `Lemmas` vouches for.
"""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass
from typing import Protocol

from structeq.index.strided import Box
from structeq.ir import intervals
from structeq.ir.graph import contiguous_strides
from structeq.logic.blocks import BOOLEAN, REAL, UNINTERPRETED, Block, Blocks, Ref, Traits, blocks_under, renamed, whole
from structeq.logic.budgets import Budget
from structeq.logic.definedness import Failure, Gives, passes_on, what_it_gives, what_shows
from structeq.logic.lemmas import Equation, Lemmas
from structeq.logic.literals import exact
from structeq.logic.quotients import divisor_of_zero_by_zero
from structeq.runtime.progress import tracked

_ONE = exact(1)


@dataclass(eq=False)
class OpenPair:
    """Two blocks whose samples agree, but which were not proved equal."""

    new: Block
    old: Ref
    ran_out: Budget | None


class Strategy(Protocol):
    def add_target(self, block: Block, is_in_the_reference: bool) -> None: ...

    def for_a_block(self, block: Block, sweep: Sweep) -> Equation | OpenPair | None:
        """What to merge it into. After a merge on an open pair, nothing that rests on it counts as proved."""

    def for_a_condition(self, condition: Ref, true: Ref) -> Equation | None: ...

    def for_a_result(self, actual: Ref, expected: Ref) -> Equation | None: ...


def _conjuncts(condition: Block, known: Container[Block]) -> Iterator[Block]:
    """The condition, and the operands of each `and` among these, short of those that are `known`."""
    pending, seen = [condition], set[Block]()
    while pending:
        block = pending.pop()
        if block not in seen and block not in known:
            seen.add(block)
            yield block
            if block.op == "and":
                pending += [operand for operand, _ in reversed(block.operands)]


def _exclude_zero(root: Block) -> None:
    """For a value that is nowhere 0 in the domain. Its factors, and what it is a root of, are not either."""
    pending = [root]
    while pending:
        block = pending.pop()
        if block.range.low == 0 and not block.range.open_low and block.range.high > 0:
            block.range = block.range._replace(open_low=True) if block.kind == REAL else block.range._replace(low=1)
            pending += [operand for operand, _ in block.operands if block.op in ("mul", "pow")]


class Sweep:
    def __init__(self, blocks: Blocks, lemmas: Lemmas, strategy: Strategy, values: Iterable[Block]) -> None:
        """`values` are both programs' results, other than gradients."""
        self._blocks, self._lemmas, self._strategy = blocks, lemmas, strategy
        self._values = set(values)
        self._in_values = set(blocks_under(self._values))
        self._ruled_out: set[Block] = set()
        self._merged: dict[Block, tuple[Ref, OpenPair | None]] = {}
        self._targets: set[Block] = set()
        self._always_defined = {blocks.zero[0], blocks.one[0]}  # as the targets are
        self._facts: set[Block] = set()  # conditions that hold throughout the domain
        self.image: dict[Block, Ref] = {}  # from the lowered blocks to the merged ones
        self.failures: dict[Block, Failure] = {}
        self.assumed: dict[Block, OpenPair] = {}  # lowered blocks whose image rests on an unproved merge
        self.in_reference: set[Block] = set()  # merged blocks
        self.is_reference = True  # which is being swept
        self._seeks_merges = True
        self.excludes_poles = False
        self.passed_poles: set[Block] = set()  # divisions by zero from which the reference goes on

    def add_reference(self, results: list[Block], requirements: list[Block], others: list[Block]) -> None:
        """A NaN in the `others` puts no input outside the domain."""
        shows, in_outputs = what_shows(results), what_shows(self._values.intersection(results))
        blocks = blocks_under([*requirements, *results, *others], self.image)
        for block in tracked("proving: the reference", blocks, len(blocks)):
            self._visit(block, shows.get(block))
            if block in in_outputs and block.may_be_undefined and (divisor := divisor_of_zero_by_zero(block)):
                _exclude_zero(self.image[divisor][0])
        for block in requirements:
            self._learn(self.image[block])
        self.in_reference = set(self._merged)
        self.is_reference = False

    def add_production(self, roots: list[Block]) -> None:
        blocks = blocks_under(roots, self.image)
        for block in tracked("proving: production", blocks, len(blocks)):
            self._visit(block, shows=None)

    def add_steps(self, roots: list[Block]) -> None:
        """The two sides of an induction's step are one body, so they need no merges to come close."""
        self._seeks_merges = False
        self.add_production(roots)

    def merged(self, ref: Ref) -> Ref:
        return renamed(self.image[ref[0]], ref[1])

    def holds(self, condition: Ref) -> bool:
        """Whether a merged condition is true throughout the domain."""
        return all(block.op == "and" or self._is_true(block) for block in _conjuncts(condition[0], self._facts))

    def _is_true(self, block: Block) -> bool:
        left, right = whole(block), self._blocks.one
        if left == right or (block.op == "or" and any(operand in self._facts for operand, _ in block.operands)):
            return True
        return bool(block.operands) and self._says(self._strategy.for_a_condition(left, right), left, right)

    def _learn(self, condition: Ref) -> None:
        self._facts.update([block for block in _conjuncts(condition[0], self._facts) if block.op != "const"])

    def _visit(self, block: Block, shows: Gives | None) -> None:
        """`shows` is the least that an undefined value here must give for the reference's results to show it."""
        operands = [renamed(self.image[operand], args) for operand, args in block.operands]
        failure = self._failure(block, operands) if block.op in ("require", "call") or self.failures else None
        if failure is not None and shows is not None and failure.gives >= shows:  # such inputs are not in the domain
            self._learn(self._blocks.not_(failure.condition))
            self.excludes_poles |= failure.gives == Gives.NOT_FINITE
            if failure.origin is block and block.attr == "nonnegative":
                operands[1][0].range = intervals.larger(operands[1][0].range, intervals.point(0))
        elif failure is not None and failure.gives == Gives.ANYTHING and self.is_reference:
            # The reference goes on from an infinity or a NaN. Only the very same computation is known to agree.
            self.passed_poles.add(failure.origin)
            box = Box(0, block.sizes, contiguous_strides(block.sizes))
            traits = Traits(block.kind, intervals.UNIT if block.kind == BOOLEAN else intervals.ANY)
            self.image[block] = self._blocks.leaf("leaf", (block, box, "value", traits), block.sizes)
            if block.kind == REAL and shows != Gives.NOT_FINITE:
                self.failures[block] = failure
            return
        elif failure is not None:
            self.failures[block] = failure
        if self.assumed and (pair := next((self.assumed[o] for o, _ in block.operands if o in self.assumed), None)):
            self.assumed[block] = pair
        new, args = operands[0] if block.op == "require" else self._blocks.rebuild(block, operands)
        if new.op == "eq" and block not in self._in_values and self._is_ruled_out(new):
            new, args = self._blocks.zero
        if new not in self._merged:
            self._merged[new] = self._merge(new)
        target, pair = self._merged[new]
        if pair is not None:
            self.assumed.setdefault(block, pair)
        elif target[0] is new and self._seeks_merges and new not in self._targets and block not in self.failures:
            self._targets.add(new)
            self._strategy.add_target(new, self.is_reference)
        self.image[block] = renamed(target, args)

    # Definedness.

    def _is_ruled_out(self, equation: Block) -> bool:
        """A norm's backward asks whether the norm is 0. It is not, if the reference has divided by it.

        A test that the reference's gradients lack, or that an output depends on, is there for the sake of that very
        pole, so it stays.
        """
        subjects = [operand for operand in equation.operands if operand != self._blocks.zero]
        if self.is_reference and len(subjects) == 1 and self._blocks.holds("nonzero", subjects[0])[0] in self._facts:
            self._ruled_out.add(equation)
        return equation in self._ruled_out

    def _failure(self, block: Block, operands: list[Ref]) -> Failure | None:
        blocks, op = self._blocks, block.op
        inherited = [(self.failures.get(operand), args) for operand, args in block.operands]
        parts = [renamed(failure.condition, args) if failure else blocks.zero for failure, args in inherited]
        found = [failure for failure, _ in inherited if failure]
        if op == "require" and not self.holds(condition := blocks.holds(block.attr, operands[1])):
            parts.append(blocks.not_(condition))
            found.append(Failure(parts[-1], block, what_it_gives(block)))
        if op == "call" and not self.is_reference and blocks.rebuild(block, operands)[0] not in self.in_reference:
            return Failure(blocks.one, block, Gives.ANYTHING)  # it could cancel out, and hide a NaN
        if not found:
            return None
        condition = blocks.or_(parts[0], blocks.where(operands[0], *parts[1:])) if op == "where" else blocks.or_(*parts)
        condition = blocks.reduce("any", None, [condition], dict(enumerate(block.inner, len(block.sizes))))
        if (
            condition == blocks.zero
            or blocks.not_(condition)[0] in self._facts
            or (op == "where" and self.holds(blocks.not_(condition)))
        ):
            return None
        gives = min(failure.gives for failure in found)
        least = passes_on(block)
        is_kept = not inherited[0][0] if op == "where" else least is not None and gives >= least
        return Failure(condition, found[0].origin, gives if is_kept else Gives.ANYTHING)

    # Merging.

    def scaled(self, target: Ref, scalar: Block, exponent: int) -> Ref | None:
        """`scalar ** exponent * target`, as something to merge into. None if it may be undefined."""
        if not self._targets >= {target[0], scalar}:
            return None
        if exponent < 0 and not self.holds(self._blocks.holds("nonzero", whole(scalar))):
            return None
        product = self._blocks.mul(self._blocks.power(whole(scalar), exponent), target)
        self._always_defined.add(product[0])
        return product

    def _merge(self, block: Block) -> tuple[Ref, OpenPair | None]:
        own = whole(block)
        is_computed = bool(block.operands) and block.op not in UNINTERPRETED
        found = self._strategy.for_a_block(block, self) if is_computed and self._seeks_merges else None
        if isinstance(found, OpenPair):
            return found.old, found
        if found is None or not self._lemmas.vouches_for(found) or found.left != own:
            return own, None
        if found.right[0] not in self._targets and found.right[0] not in self._always_defined:
            return own, None
        is_equal = found.ratio == _ONE
        return found.right if is_equal else self._blocks.mul(self._blocks.constant(found.ratio), found.right), None

    def are_equal(self, expected: Ref, actual: Ref) -> bool:
        """For two results, wherever both are defined."""
        left, right = self.merged(actual), self.merged(expected)
        return left == right or self._says(self._strategy.for_a_result(left, right), left, right)

    def _says(self, equation: Equation | None, left: Ref, right: Ref) -> bool:
        return equation is not None and self._lemmas.vouches_for(equation) and equation == (left, _ONE, right)
