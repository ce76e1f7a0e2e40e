"""Loops over many tiles: no walk is as deep as the loop is long, and what a loop carries is proved."""

import contextlib
import inspect
import itertools
import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from structeq.index.overlaps import Overlaps
from structeq.index.strided import Box
from structeq.logic.algebra import Algebra, OutOfBudget
from structeq.logic.algebra.ring import atom
from structeq.logic.budgets import BUDGETS
from structeq.logic.cuts import Cut
from structeq.normalise import Constants, normalise
from structeq.normalise.isomorphism import match
from structeq.search import prove
from structeq.search.axes import Axes
from tests.logic.long_axes import is_proved
from tests.oracles import addresses, run_blocks, traced

WIDTH, TRIPS = 20, 320


@contextlib.contextmanager
def stack_of(frames):
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(len(inspect.stack(0)) + frames)
    try:
        yield
    finally:
        sys.setrecursionlimit(limit)


def folding(step, start, order=iter):
    def program(x):
        carried = start
        for tile in order(x.split(WIDTH, 1)):
            carried = step(carried, tile)
        return carried

    return program


def scaled_by(total):
    return lambda x: x * (total(x).sum(1, keepdim=True) + 1).rsqrt()


LOOPS = {
    "sum": (scaled_by(torch.square), scaled_by(folding(lambda total, tile: total + tile * tile, 0))),
    "backwards": (lambda x: x.sum(1), folding(lambda total, tile: total + tile.sum(1), 0, reversed)),
    "maximum": (lambda x: x.amax(1), folding(lambda top, tile: top.maximum(tile.amax(1)), torch.tensor(-torch.inf))),
    "pieces": (lambda x: x + x, lambda x: torch.cat([2 * tile for tile in x.split(WIDTH, 1)], 1)),
}


@pytest.mark.parametrize("name", LOOPS)
def test_a_loop_is_proved_on_a_stack_that_is_shorter(name):
    trace = traced(lambda x: [program(x) for program in LOOPS[name]], [torch.randn(2, WIDTH * TRIPS)])
    with stack_of(TRIPS // 2):
        reference, production = (normalise(trace.graph, Constants()) for _ in range(2))
        for side, graph in enumerate((reference, production)):
            graph.results = {"output": graph.results[f"output.{side}"]}
        proof = prove(reference, production, match(reference, production))
    assert proof.proved == ["output"] and not proof.open


def test_a_cut_may_be_nested_deeply():
    cut = Cut(2)
    for _ in range(5000):
        cut = Cut(cut.size + 2, (Cut(2), cut))
    assert [box.offset for box in cut.boxes(cut.size)] == list(range(0, cut.size, 2))


def test_the_algebra_names_its_budget_for_nesting():
    algebra = Algebra()
    value = atom(algebra.head("leaf", "x"))
    with pytest.raises(OutOfBudget) as error, algebra.within(BUDGETS.lemma):
        for _ in range(1000):
            value = algebra.apply("erf", value)
    assert error.value.budget == BUDGETS.nesting


def boxes_with(strides):
    return st.builds(Box, st.integers(0, 90), st.tuples(*[st.integers(2, 3)] * len(strides)), st.just(strides))


strides = st.lists(st.sampled_from([-12, -1, 0, 1, 2, 5, 12, 30]), max_size=3).map(tuple)


@settings(max_examples=60, deadline=None)
@given(strides.flatmap(lambda own: st.lists(boxes_with(own), min_size=10, max_size=14)), strides.flatmap(boxes_with))
def test_no_box_that_shares_an_address_is_overlooked(boxes, other):
    overlaps = Overlaps(boxes)
    for box in (other, *boxes):
        meeting = [k for k, own in enumerate(boxes) if {*addresses(own).flat} & {*addresses(box).flat}]
        assert {*meeting} <= {*overlaps.near(box)}


@pytest.mark.parametrize("strides", [(1, 64), (64, 1)])
def test_a_row_or_a_column_is_near_itself_alone(strides):
    boxes = [Box(k * strides[0], (64,), strides[1:]) for k in range(64)]
    overlaps = Overlaps(boxes)
    assert [overlaps.near(box) for box in boxes] == [[k] for k in range(64)]


def carrying_argmax(wins=torch.gt, offset=1, sign=1, keeps=True):
    def program(x):
        best, index = torch.tensor(-sign * torch.inf), torch.tensor(0)
        for number, tile in enumerate(x.split(WIDTH, 1)):
            value, place = tile.max(1) if sign > 0 else tile.min(1)
            is_better = wins(value, best)
            index = torch.where(is_better, place + offset * number * WIDTH, index)
            best = torch.where(is_better, value, best) if keeps else value
        return best, index

    return program


@pytest.mark.parametrize("length", [2 * WIDTH, 3 * WIDTH + 1, 12 * WIDTH + 7])
def test_a_carried_argmax_is_proved(length):
    inputs = [torch.randn(3, length)]
    assert is_proved(lambda x: tuple(x.max(1)), carrying_argmax(), inputs)
    assert is_proved(carrying_argmax(torch.lt, sign=-1), lambda x: tuple(x.min(1)), inputs)


@pytest.mark.parametrize(
    ("before", "options"),
    [
        (torch.clone, {"wins": torch.ge}),
        (torch.clone, {"offset": 0}),
        (torch.clone, {"keeps": False}),
        (torch.log, {}),  # a NaN wins an argmax, and loses every comparison
        (lambda x: torch.linalg.pinv(x).T, {}),
    ],
    ids=["last of equals", "no offset", "forgets the best", "undefined", "no rule"],
)
def test_a_near_miss_of_a_carried_argmax_is_not_proved(before, options):
    production = carrying_argmax(**options)
    assert not is_proved(lambda x: before(x).argmax(1), lambda x: production(before(x))[1], [torch.rand(3, 3 * WIDTH)])


@pytest.mark.parametrize("edges", [[1, 2, 3, 4, 5], [2, 4], [2, 3], [4]])
def test_an_argmax_in_tiles_is_torchs(monkeypatch, edges):
    """On every row of ties and masks, whichever tiles the search proposes. The last piece is padding."""

    def program(x, mask):
        rows = torch.cat([part.masked_fill(own, -torch.inf) for part, own in zip(x.split(2, 1), mask.split(2, 1))], 1)
        return torch.cat([rows, torch.full((len(x), 1), -torch.inf)], 1).argmax(1)

    monkeypatch.setattr(Axes, "tiles_of_row", lambda self, node: edges)
    levels = torch.tensor(list(itertools.product(range(3), repeat=5)), dtype=torch.float64)
    inputs = [levels - 3, levels == 2]
    trace = traced(program, inputs)
    (indices,) = run_blocks(normalise(trace.graph, Constants()), ["output"], dict(zip(trace.inputs, inputs))).values()
    assert indices.tolist() == program(*inputs).tolist()
