"""Bit operations and shifts: each form against real execution, and the spellings that are proved equal."""

import operator

import pytest
import torch

from structeq.normalise import Constants, normalise
from tests.logic.long_axes import LONG, is_proved
from tests.oracles import run_blocks, run_normal_form, traced

DTYPES = [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
MASKS = [0, 1, 6, 15, 0x55, 0x70, 127, 128, 255, 256, -1, -2, -16, -128, 0xF0F]
COUNTS = [0, 1, 4, 6, 7, 8, 9, 15, 16, 31, 32, 63, 64, 256, 260, -1]
ON_MASKS, SHIFTS = (operator.and_, operator.or_, operator.xor), (operator.lshift, operator.rshift)


def edges_of(dtype):
    """Each value of a byte, and the ends of the dtype."""
    limits = torch.iinfo(dtype)
    ends = [limits.min, limits.min + 1, limits.max - 1, limits.max, limits.max // 3]
    return torch.cat([torch.arange(-130, 260).to(dtype), torch.tensor(ends, dtype=dtype)])


def assert_runs_as_torch(run, program, *inputs):
    trace, expected = traced(program, inputs), program(*inputs)
    normal, names = normalise(trace.graph, Constants()), [f"output.{k}" for k in range(len(expected))]
    assert not any(node.op == "fn" for node in normal.nodes)
    for (name, actual), wanted in zip(run(normal, names, dict(zip(trace.inputs, inputs))).items(), expected):
        assert actual.tolist() == wanted.flatten().to(actual.dtype).tolist(), name


def with_constants(x):
    masked = [op(x, mask) for op in ON_MASKS for mask in MASKS]
    return [~x, *masked, *(op(x, count) for op in SHIFTS for count in COUNTS)]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_the_normal_form_is_what_torch_computes(dtype):
    def with_tensors(x, y):
        constant = torch.full((2, 1), 3, dtype=dtype)  # which gives the result its shape
        return [
            op(*pair) for op in ON_MASKS + SHIFTS for pair in ((x, y), (x, y.to(torch.int8)), (x, constant), (5, y))
        ]

    x = edges_of(dtype)
    assert_runs_as_torch(run_normal_form, with_constants, x)
    assert_runs_as_torch(run_normal_form, with_tensors, x, x.roll(17))


@pytest.mark.parametrize("dtype", DTYPES[:3], ids=str)
def test_the_blocks_are_what_torch_computes(dtype):
    assert_runs_as_torch(run_blocks, with_constants, edges_of(dtype))


@pytest.mark.parametrize("dtype", DTYPES[3:], ids=str)
def test_the_blocks_of_wide_integers_are_what_torch_computes(dtype):
    """Blocks are run in float64, which holds these."""

    def program(x):
        masked = [op(x, mask) for op in ON_MASKS for mask in MASKS]
        return [*masked, *(x >> count for count in COUNTS), *([x << 56, x << 64] if dtype == torch.int64 else [])]

    assert_runs_as_torch(run_blocks, program, edges_of(torch.int16).to(dtype))


@pytest.mark.parametrize("dtype", DTYPES[:3], ids=str)
def test_the_bounds_of_a_result_hold_its_values(dtype):
    """A bound that is too tight would decide a comparison."""

    def reaches_its_ends(x):
        operands = [(x, edges_of(dtype)), (x % 16, torch.arange(16).to(dtype))]
        results = [(op(own, m), op(real, m)) for own, real in operands for op in ON_MASKS for m in (6, 0x70, -16)]
        return [test for own, real in results for test in (own >= ends[0](real), own <= ends[1](real))]

    ends = [lambda real: max(real.tolist()), lambda real: min(real.tolist())]
    assert_runs_as_torch(run_blocks, reaches_its_ends, edges_of(dtype))


def test_the_blocks_of_two_numbers_whose_common_bits_are_known_are_what_torch_computes():
    def program(x, y):
        pairs = [(x, x), (x & 1, y >> 7 & 1), (x << 4, y & 15), (y & 3, (x >> 3) * 4 + 8)]
        return [op(*pair) for op in ON_MASKS for pair in pairs]

    assert_runs_as_torch(run_blocks, program, edges_of(torch.int8), edges_of(torch.int8).roll(37))


def nibbles(q):
    return torch.stack([q >> 4 * k & 15 for k in range(8)], -1)


def signed(nibble):
    return (nibble ^ 8) - 8


# The dtype, two equal spellings, and a near miss.
TRIPLES = {
    "high_nibble": (torch.uint8, lambda q: q >> 4, lambda q: (q & 0xF0) >> 4, lambda q: (q & 0x70) >> 4),
    "sign_of_a_shift": (torch.int8, lambda q: q >> 4, lambda q: (q & -16) // 16, lambda q: (q >> 4) & 15),
    "shift_rounds_down": (torch.int32, lambda q: q >> 1, lambda q: q // 2, lambda q: q.div(2, rounding_mode="trunc")),
    "mask_is_no_fmod": (torch.int32, lambda q: q & 7, lambda q: q - (q >> 3) * 8, lambda q: q.fmod(8)),
    "widened_first": (torch.uint8, lambda q: (q & 15).int(), lambda q: q.int() & 15, lambda q: q.int() & 31),
    "narrowed": (torch.int32, lambda q: q.to(torch.uint8).int(), lambda q: q & 255, lambda q: q.to(torch.int8).int()),
    "two_shifts": (torch.int32, lambda q: q >> 8, lambda q: q >> 3 >> 5, lambda q: q >> 3 >> 4),
    "field": (torch.int32, lambda q: q >> 8 & 15, lambda q: (q & 0xF00) >> 8, lambda q: (q & 0x1F00) >> 8),
    "sign_extension": (torch.int8, lambda q: q << 4 >> 4, lambda q: signed(q & 15), lambda q: q + 0),
    "sign_extension_in_int64": (torch.int64, lambda q: q << 60 >> 60, lambda q: signed(q & 15), lambda q: q + 0),
    "shift_wraps": (torch.uint8, lambda q: (q << 4).int(), lambda q: (q.int() & 15) * 16, lambda q: q.int() * 16),
    "complement": (torch.uint8, lambda q: ~q, lambda q: q ^ 255, lambda q: q ^ 127),
    "or": (torch.int16, lambda q: (q | 6).int(), lambda q: (q.int() & ~6) + 6, lambda q: q.int() + 6),
    "oversize_right": (torch.int8, lambda q: q >> 9, lambda q: q >> 7, lambda q: q >> 1),
    "oversize_left": (torch.int32, lambda q: q << 33, lambda q: q * 0, lambda q: q << 1),
    "table_of_counts": (
        torch.int32,
        nibbles,
        lambda q: q[..., None] >> torch.arange(0, 32, 4, dtype=torch.int32) & 15,
        lambda q: q[..., None] >> torch.arange(28, -4, -4, dtype=torch.int32) & 15,
    ),
    "packed_fields": (
        torch.uint8,
        lambda q: q << 4 | q.flip(0) & 15,
        lambda q: q % 16 * 16 + q.flip(0) % 16,
        lambda q: q << 4 | q.flip(0) & 31,
    ),
    "fields_that_overlap": (
        torch.int32,
        lambda q: (q & 7) << 3 | q.flip(0) & 15,
        lambda q: q.flip(0) % 16 | q % 8 * 8,
        lambda q: q % 8 * 8 + q.flip(0) % 16,
    ),
    "negative_low_field": (
        torch.int8,
        lambda q: q << 4 | q.flip(0) >> 4,
        lambda q: q.flip(0) // 16 | q * 16,
        lambda q: (q << 4) + (q.flip(0) >> 4),
    ),
    "xor_of_two_numbers": (
        torch.int8,
        lambda q: (q ^ q.flip(0)).int(),
        lambda q: (q.flip(0) | q).int() - (q.int() & q.flip(0)),
        lambda q: (q.flip(0) | q).int(),
    ),
    "single_bits": (torch.int16, lambda q: q & 1 & (q >> 1 & 1), lambda q: q % 2 * (q // 2 % 2), lambda q: q % 2),
    "counts_from_data": (
        torch.int32,
        lambda q: q >> q.flip(0),
        lambda q: q.bitwise_right_shift(q.flip(0)),
        lambda q: q.flip(0) >> q,
    ),
}


@pytest.mark.parametrize("name", TRIPLES)
def test_a_spelling_is_proved_and_its_near_miss_is_not(name):
    dtype, reference, production, miss = TRIPLES[name]
    values = edges_of(dtype)
    assert torch.equal(reference(values), production(values)) and not torch.equal(reference(values), miss(values))
    inputs = [values[: 3 * LONG].reshape(3, LONG)]
    assert is_proved(reference, production, inputs)
    assert not is_proved(reference, miss, inputs)


SIGN_EXTENSIONS = {
    "xor": (lambda q: ((q & 15) ^ 8) - 8, True),
    "shifts": (lambda q: (q << 4) >> 4, True),
    "remainder": (lambda q: (q + 8) % 16 - 8, True),
    "threshold one too high": (lambda q: torch.where(q % 16 > 8, q % 16 - 16, q % 16), False),
    "a bit too many": (lambda q: (q << 3) >> 3, False),
    "wrong at one value": (lambda q: torch.where(q == 77, 0, (q << 4) >> 4), False),
}


@pytest.mark.parametrize("name", SIGN_EXTENSIONS)
def test_a_nibble_with_its_sign_is_proved_only_if_it_is_right_for_every_byte(name):
    def reference(q, scale):
        return (torch.where(q % 16 > 7, q % 16 - 16, q % 16) * scale).sum(1)

    def production(q, scale):
        return (SIGN_EXTENSIONS[name][0](q) * scale).sum(1)

    inputs = [torch.arange(-128, 128, dtype=torch.int8)[None], torch.rand(1, 256) + 1]
    assert torch.equal(reference(*inputs), production(*inputs)) == SIGN_EXTENSIONS[name][1]
    assert is_proved(reference, production, inputs) == SIGN_EXTENSIONS[name][1]
