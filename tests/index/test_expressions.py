"""Index expressions, their runs and isl's answers, against enumerating random ones in NumPy."""

import random

import numpy as np
import pytest

from structeq.index import enumeration, runs, solving
from structeq.index import expressions as ex


class Draws:
    """Each gives an expression and, computed apart from it, its value at every point."""

    def __init__(self, seed, tables=False):
        self.random, self.tables = random.Random(seed), tables
        self.shape = [self.random.choice([1, 2, 3, 4, 7, 8, 16, 33]) for _ in range(3)]
        self.positions = np.indices(self.shape)
        self.place = ex.flat_position(range(3), self.shape)

    def affine(self):
        if self.random.random() < 0.5:
            return self.place, np.arange(self.positions[0].size).reshape(self.shape)
        factors = [self.random.choice([0, 0, 1, 1, -1, 2, 3, -4, 8, 12]) for _ in self.shape]
        terms = (ex.position(axis, size) * factors[axis] for axis, size in enumerate(self.shape))
        return sum(terms, ex.Expression()), np.tensordot(factors, self.positions, 1)

    def integer(self, depth=2):
        if not depth:
            return self.affine()
        (one, values), number = self.integer(depth - 1), self.random.choice([1, 2, 3, 4, 6, 8, 12, 21, 32])
        match self.random.randrange(8):
            case 0 | 1:
                return one // number, values // number
            case 2 | 3:
                return one % number, values % number
            case 4:
                shift = self.random.randint(-20, 20)
                return -one + shift, shift - values
            case 5 if self.tables:
                table = np.array([self.random.randrange(9) for _ in range(number)])
                return ex.tabulated(table, [one % number]), table[values % number]
            case 6:
                conditions, holds = self.mask(depth - 1)
                return one + ex.indicator(conditions) * number, values + holds * number
        other, others = self.integer(depth - 1)
        return one * number + other, values * number + others

    def mask(self, depth=2):
        if not depth or self.random.random() < 0.5:
            (one, values), sign = self.integer(depth), self.random.choice([1, -1])
            edge = self.random.randint(int(values.min()) - 1, int(values.max()) + 1)
            return ex.all_of([(one - edge) * sign]), (values - edge) * sign >= 0
        (one, holds), (other, others) = self.mask(depth - 1), self.mask(depth - 1)
        return self.random.choice(
            [
                (ex.all_of(one + other), holds & others),
                (ex.either(one, other), holds | others),
                (ex.negation(ex.all_of(one + other)), ~(holds & others)),
            ]
        )


def points_in(found):
    points = []
    for run in found:
        own = np.array([[run.place, run.address]])
        for size, *strides in run.steps:
            own = (own[:, None] + np.arange(size)[:, None] * strides).reshape(-1, 2)
        points += own.tolist()
    return sorted(points)


def check_values(draws):
    (value, values), (conditions, holds) = draws.integer(3), draws.mask()
    assert (enumeration.table_of(value, 3) == values).all()
    assert (enumeration.truth_table_of(conditions, 3) == holds).all()
    assert value.envelope[0] <= values.min() and values.max() <= value.envelope[1]


def check_runs(draws):
    (address, addresses), (conditions, holds) = draws.integer(), draws.mask(1)
    try:
        found = runs.runs_of(draws.place, address, conditions)
    except (runs.TooManyRuns, enumeration.TooManyPoints):
        return False
    assert points_in(found) == np.stack([np.flatnonzero(holds), addresses[holds]], 1).tolist()
    return True


def check_answers(draws):
    (value, values), (conditions, holds) = draws.integer(), draws.mask(1)
    expected = (values[holds].min(), values[holds].max()) if holds.any() else None
    assert solving.extremes(value, conditions) == expected
    target = draws.random.randint(int(values.min()), int(values.max()))
    try:
        point = solving.find_point((*conditions, value - target, -value + target))
    except solving.Unsolved:
        assert draws.tables
        return
    is_a_solution = holds & (values == target)
    if point is None:
        assert not is_a_solution.any()
    else:
        assert is_a_solution[tuple(point.get(ex.Axis(*axis), 0) for axis in enumerate(draws.shape))]


@pytest.mark.parametrize("tables", [False, True])
def test_simplifying_keeps_the_values(tables):
    for seed in range(400):
        check_values(Draws(seed, tables))


@pytest.mark.parametrize(("tables", "limit"), [(False, 1 << 26), (False, 0), (True, 1 << 26), (True, 40)])
def test_runs_hold_each_active_point_once(monkeypatch, tables, limit):
    monkeypatch.setattr(enumeration, "MAX_ENUMERATED", limit)
    monkeypatch.setattr(runs, "_MAX_CUTS", 200)
    runs._remembered_runs.cache_clear()
    assert sum(check_runs(Draws(seed, tables)) for seed in range(120)) > 90


@pytest.mark.parametrize(("tables", "cuts"), [(False, 8), (False, 0), (True, 8)], ids=["boxes", "isl", "tables"])
def test_extremes_and_points_are_exact(monkeypatch, tables, cuts):
    monkeypatch.setattr(solving, "_CUTS_FOR_EACH_ATOM", cuts)
    solving._quasi_affine.cache_clear()
    for seed in range(120):
        check_answers(Draws(seed, tables))


def test_a_table_of_a_digit_is_not_enumerated_with_the_rest():
    place = ex.flat_position([0, 1], [10**7, 1024])
    address = place - place % 750 + ex.tabulated(np.minimum(np.arange(750) + 1, 700), [place % 750])
    assert solving.extremes(address, (-place + (750 * 10**7 - 1),)) == (1, 750 * 10**7 - 50)


def test_the_digits_of_a_flat_offset_are_one_box_at_any_size():
    count, place = 10**9 * 12 * 750, ex.flat_position([0, 1], [-(-(10**9) * 12 * 750 // 1024) + 1, 1024])
    transposed = place // 750 % 12 + place % 750 * 12 + place // 9000 * 9000
    (run,) = runs.runs_of(place, transposed, (-place + (count - 1),))
    assert run == runs.Run(0, 0, ((10**9, 9000, 9000), (12, 750, 1), (750, 1, 12)))
    assert solving.extremes(transposed, (-place + (count - 1),)) == (0, count - 1)


def test_a_diagonal_is_one_run(monkeypatch):
    monkeypatch.setattr(enumeration, "MAX_ENUMERATED", 0)
    row, column = ex.position(0, 101), ex.position(1, 101)
    found = runs.runs_of(row * 101 + column, row, (row - column, column - row))
    assert found == [runs.Run(0, 0, ((101, 102, 1),))]


def test_isl_gives_up_after_so_much_work(monkeypatch):
    monkeypatch.setattr(solving, "MAX_OPERATIONS", 10)
    monkeypatch.setattr(solving, "_CUTS_FOR_EACH_ATOM", 0)
    with pytest.raises(solving.Unsolved):
        solving.find_point((ex.position(0, 1000) % 7 - 3,))
    assert solving.extremes(ex.position(0, 1000) * 6 % 9 + ex.position(0, 1000) % 2) == (0, 7)  # by enumeration
    with pytest.raises(enumeration.TooManyPoints):
        solving.extremes(ex.position(0, 10**9) * 6 % 9 + ex.position(0, 10**9) % 2)
