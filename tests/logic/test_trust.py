"""The search is not trusted: whatever it answers, a wrong pair stays unproved. And a report names the spent budget."""

import dataclasses
import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from structeq.logic import lowering
from structeq.logic.blocks import whole
from structeq.logic.budgets import BUDGETS
from structeq.logic.cuts import Cut
from structeq.logic.lemmas import Equation
from structeq.logic.literals import exact
from structeq.logic.sweep import OpenPair
from structeq.search import allowances, merges, windows
from structeq.search.merges import Merges
from tests.oracles import unchecked

X = torch.randn(3, 130)


def square(x):
    return ((x + 1) * (x + 1)).mean(1).exp()


def expanded(x, middle=2):
    return (x * x + middle * x + 1).mean(1).exp()


@pytest.fixture
def twin(monkeypatch):
    """Gives an earlier block of the same sizes, equal or not."""
    targets = {}
    monkeypatch.setattr(Merges, "add_target", lambda self, block, _: targets.setdefault((block.op, block.sizes), block))
    return lambda block: targets.get((block.op, block.sizes))


@pytest.mark.parametrize(
    "lie", [lambda a, b: Equation(whole(a), exact(1), whole(b)), lambda a, b: OpenPair(a, whole(b), None)]
)
def test_a_merge_without_a_lemma_proves_nothing(monkeypatch, twin, lie):
    def for_a_block(self, block, sweep):
        return lie(block, twin(block)) if twin(block) and not sweep.is_reference else None

    monkeypatch.setattr(Merges, "for_a_block", for_a_block)
    monkeypatch.setattr(Merges, "for_a_result", lambda self, left, right: Equation(left, exact(1), right))
    assert unchecked(square, lambda x: expanded(x, 3), [X]).verdict == "different"


def test_a_true_equation_about_other_blocks_proves_nothing(monkeypatch):
    honest = Merges.for_a_result
    monkeypatch.setattr(Merges, "for_a_result", lambda self, left, right: honest(self, left, left))
    assert unchecked(square, lambda x: expanded(x, 3), [X]).verdict == "different"


def joined(parts):
    return Cut(sum(part.size for part in parts), tuple(parts))


def multiplied(parts):
    return Cut(parts[0].size * parts[1].size, tuple(parts), is_product=True)


def wider(cuts):
    return st.lists(cuts, min_size=2, max_size=3).map(joined) | st.tuples(cuts, cuts).map(multiplied)


@given(st.recursive(st.integers(1, 4).map(Cut), wider, max_leaves=6), st.booleans())
def test_the_boxes_of_any_cut_hold_each_position_once(cut, is_reversed):
    cut = dataclasses.replace(cut, is_reversed=is_reversed)
    positions = [
        box.offset + sum(index * stride for index, stride in zip(indices, box.strides))
        for box in cut.boxes(cut.size)
        for indices in itertools.product(*map(range, box.sizes))
    ]
    assert sorted(positions) == list(range(cut.size))


@pytest.mark.parametrize("cut", [Cut(5), Cut(6, (Cut(2), Cut(3))), Cut(6, (Cut(2), Cut(2)), is_product=True)])
def test_a_cut_that_leaves_positions_out_is_refused(cut):
    with pytest.raises(AssertionError, match="positions"):
        cut.boxes(6)


@pytest.mark.parametrize(
    ("module", "names"),
    [
        (merges, ["lemma", "result", "multiple"]),
        (windows, ["window"]),
        (merges, ["waste", "result", "multiple"]),
        (lowering, ["pieces"]),
    ],
)
def test_a_report_says_which_budget_ran_out(monkeypatch, module, names):
    assert unchecked(square, expanded, [X]).verdict == "equivalent"
    spent = {name: getattr(BUDGETS, name)._replace(amount=0) for name in names}
    for reader in (module, allowances):
        monkeypatch.setattr(reader, "BUDGETS", BUDGETS._replace(**spent, waste_per_block=0))
    report = unchecked(square, expanded, [X])
    assert report.verdict == "unknown"
    assert f"the budget of {spent[names[0]]} ran out" in " ".join(str(report).split())
