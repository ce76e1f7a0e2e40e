"""Conditions on indices alone are simplified by isl. Each is held against its value at every position."""

import random

import numpy as np
import pytest
import torch

from structeq.logic.blocks import Blocks, blocks_under
from structeq.logic.conditions import Conditions
from structeq.search.fingerprints import aligned
from tests.logic.long_axes import check_triple
from tests.oracles import run_block

SIZES = (5, 7, 9)


def number(blocks, chance, depth):
    if not depth:
        used = tuple(chance.sample(range(3), chance.randint(1, 2)))
        strides = tuple(chance.choice([-3, -1, 1, 2, 4]) for _ in used)
        return blocks.leaf("affine", (chance.randint(-5, 5), strides), tuple(SIZES[own] for own in used))[0], used
    first, second = (number(blocks, chance, depth - 1) for _ in range(2))
    return chance.choice(
        [
            lambda: blocks.add(first, blocks.negative(second)),
            lambda: blocks.make("maximum", None, [first, second]),
            lambda: blocks.make("fn", "floordiv", [first, blocks.number(chance.choice([-3, 2, 4]))]),
            lambda: blocks.where(condition(blocks, chance, 0), first, second),
            lambda: first,
        ]
    )()


def condition(blocks, chance, depth):
    if not depth:
        return chance.choice([blocks.greater, blocks.equal])(*(number(blocks, chance, 0) for _ in range(2)))
    first, second = (condition(blocks, chance, depth - 1) for _ in range(2))
    return chance.choice(
        [
            lambda: blocks.and_(first, blocks.not_(second)),
            lambda: blocks.or_(first, second),
            lambda: blocks.and_(first, blocks.greater(number(blocks, chance, 1), blocks.zero)),
            lambda: blocks.reduce("any", None, [blocks.and_(first, second)], {2: SIZES[2]}),
        ]
    )()


def table_of(ref, sizes):
    arrays = {}
    for block in blocks_under([ref[0]]):
        arrays[block] = run_block(block, arrays, {})
    return np.broadcast_to(aligned(arrays[ref[0]], ref[1], len(sizes))[0], sizes)


def test_a_simpler_condition_holds_at_the_same_positions():
    simplified = 0
    for seed in range(300):
        blocks = Blocks()
        block, _ = condition(blocks, random.Random(seed), 2)
        if (simpler := Conditions().simplest(blocks, block)) is not None:
            simplified += 1
            whole = block, tuple(range(len(block.sizes)))
            assert (table_of(simpler, block.sizes) == table_of(whole, block.sizes)).all(), seed
    assert simplified > 100


@pytest.mark.parametrize("function", [torch.reciprocal, torch.log, lambda total: (-total / 99).exp()])
def test_a_function_of_sums_that_are_equal_by_their_indices(function):
    def under(*masks):
        rows, columns = torch.arange(48)[:, None], torch.arange(48)
        return lambda x: function(sum((x.exp() * mask(rows, columns)).sum(1) for mask in masks))

    def earlier_tiles(rows, columns):
        return columns // 8 < rows // 8

    def own_tile(ahead):
        return lambda rows, columns: (columns // 8 == rows // 8) & (columns <= rows + ahead)

    right, wrong = (under(earlier_tiles, own_tile(ahead)) for ahead in (0, 1))
    check_triple(under(torch.ge), right, wrong, [torch.randn(48, 48)])
