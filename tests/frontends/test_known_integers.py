"""A kernel's integers, masks and races, on random programs, against computing every lane as the hardware does."""

import operator
import random

import numpy as np
import pytest
import torch

from structeq.errors import CaptureError
from structeq.frontends.triton import arithmetic, known, races
from structeq.frontends.triton.known import GRID_RANK
from structeq.frontends.triton.pieces import pieces_of
from structeq.frontends.triton.touches import Touch
from structeq.frontends.triton.ttir import Op, Type
from structeq.index import enumeration
from structeq.index.expressions import Expression, all_of, position, tabulated
from structeq.runtime.source import Site

PROGRAMS, LANES = 13, 8


def quotient(a, b):
    return abs(a) // abs(b) * np.sign(a) * np.sign(b)


ON_INTEGERS = {
    **{"addi": operator.add, "subi": operator.sub, "muli": operator.mul, "minsi": np.minimum, "maxsi": np.maximum},
    **{"divsi": quotient, "remsi": lambda a, b: a - b * quotient(a, b), "andi": operator.and_, "xori": operator.xor},
    **{"shli": operator.lshift, "shrsi": operator.rshift},
}
COMPARISONS = {word: getattr(operator, word[-2:]) for word in ("slt", "sle", "sgt", "sge", "eq", "ne")}
ON_MASKS = {"andi": operator.and_, "ori": operator.or_, "xori": operator.xor}


def applied(name, operands, dtype=torch.int32, word=""):
    op = Op(f"arith.{name}", keywords=[word], types=[Type((LANES,), dtype)])
    return arithmetic.on_known(op, arithmetic.function_name(op), operands, lambda compute: compute)


def random_step(draws, integers, masks):
    """The lifted result of one more op, and its exact value."""

    def number(*choices):
        value = draws.choice(choices)
        return known.constant(value, 1), np.array(value)

    def recent(values):
        return draws.choice(values[-4:] if draws.random() < 0.7 else values)

    (one, values), kind = recent(integers), draws.random()
    other, others = recent(integers) if draws.random() < 0.4 else number(-8, -3, -1, 1, 2, 3, 5, 7, 8, 21, 2**25 + 1)
    if kind < 0.2:
        word = draws.choice(list(COMPARISONS))
        return applied("cmpi", [one, other], word=word), COMPARISONS[word](values, others)
    if kind < 0.3:
        (one, values), (other, others), name = recent(masks), recent(masks), draws.choice(list(ON_MASKS))
        return applied(name, [one, other], torch.bool), ON_MASKS[name](values, others)
    if kind < 0.4:
        mask, holds = recent(masks)
        return applied("select", [mask, one, other]), np.where(holds, values, others)
    if kind < 0.45:
        mask, holds = recent(masks)
        return applied("extui", [mask]), holds.astype(np.int64)
    name = draws.choice([*ON_INTEGERS, "addi", "divsi", "remsi"])
    if name.startswith("sh"):
        other, others = number(0, 1, 3, 28)
    elif name in ("divsi", "remsi") and not others.all():
        other, others = number(-6, 6)
    return applied(name, [one, other]), ON_INTEGERS[name](values, others)


def check_integers(seed):
    draws, programs, lanes = (
        random.Random(seed),
        known.progression(2, 2 + PROGRAMS, 0, 1),
        known.progression(0, 8, 3, 1),
    )
    offsets = applied("addi", [applied("muli", [programs, known.constant(LANES, 1)]), lanes])
    integers = [(value, value.as_tensor().numpy()) for value in (programs, lanes, offsets)]
    masks = [(known.constant(True, 1), np.array(True))]
    for _ in range(14):
        try:
            result, exact = random_step(draws, integers, masks)
        except enumeration.TooManyPoints:
            continue
        assert result.has_wrapped == bool((exact != exact.astype(np.int32)).any())
        assert result.is_mask == (exact.dtype == bool)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(enumeration, "MAX_ENUMERATED", PROGRAMS * LANES)
            assert (result.table == exact).all() and (result.as_tensor().numpy() == exact).all()
        if not result.has_wrapped:
            (masks if result.is_mask else integers).append((result, exact))
        else:
            with pytest.raises(CaptureError, match="overflows its 32 bits"):
                applied("remsi", [result, known.constant(3, 1)])


@pytest.mark.parametrize("limit", [1 << 26, PROGRAMS * LANES - 1], ids=["tables of lanes", "tables of digits"])
def test_integers_are_those_of_the_hardware(monkeypatch, limit):
    monkeypatch.setattr(enumeration, "MAX_ENUMERATED", limit)
    for seed in range(100):
        check_integers(seed)


def random_touch(draws, stride):
    programs = draws.choice([range(PROGRAMS), range(PROGRAMS), range(1), range(4, 9)])
    program, lane = position(0, len(programs)) + programs.start, position(GRID_RANK, LANES)
    flat, shift = program * LANES + lane, draws.choice([0, 0, 0, 1, 4, 200])
    address = draws.choice(
        [
            *[program * stride + lane] * 4,
            program + lane * PROGRAMS,
            flat % 26 * 4 + flat // 26,
            flat // 2,
            (program + 1) % PROGRAMS * stride + lane,
            program * stride + tabulated(np.arange(LANES) ^ 5, [lane]),
        ]
    )
    conditions = all_of(draws.choice([[], [], [-lane + 5], [-flat + 30], [lane % 2 - 1], [Expression(-1)]]))
    kind, shape = draws.choice(["reads", "writes", "adds to"]), (len(programs), *[1] * (GRID_RANK - 1), LANES)
    grid, pieces = (programs, *[range(1)] * (GRID_RANK - 1)), pieces_of(shape, address + shift, conditions)
    return Touch(kind, grid, address + shift, conditions, Site(), True, shape, pieces, Op("tt.load"), 0)


def check_races(seed):
    draws, sizes = random.Random(seed), (PROGRAMS, 1, 1)
    stride = draws.choice([6, 8, 8, 16])
    touches = [random_touch(draws, stride) for _ in range(draws.randint(1, 3))]
    lanes = {(touch.kind, *map(int, lane)) for touch in touches for lane in zip(*touch.enumerated(sizes))}
    clashes = {
        (one, other)
        for one in lanes
        for other in lanes
        if one[1] == other[1] and one[2] != other[2] and (one[0] != other[0] or one[0] == "writes")
    }
    if (race := races.find_race(touches, sizes)) is None:
        assert not clashes
    else:
        assert tuple((touch.kind, race.address, program) for touch, program in (race.first, race.second)) in clashes
    for touch in (touch for touch in touches if not touch.address.has_tables):
        addresses, _ = touch.enumerated(sizes)
        assert touch.may_repeat_an_address() == (len(set(addresses)) < len(addresses))
    return race is not None


def test_a_race_is_found_if_and_only_if_there_is_one():
    assert 30 < sum(map(check_races, range(150))) < 120
