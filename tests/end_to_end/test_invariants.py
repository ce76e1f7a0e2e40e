"""Invariants that a user states: each is proved before it is used, and none makes a verdict wrong."""

import pytest
import torch

import structeq
from structeq import invariant

triton = pytest.importorskip("triton")

import triton.language as tl  # noqa: E402

HEADS, WIDTH = 3, 4


def steps(state, keys, values):
    """The delta rule, with the state after each step."""
    states = []
    for key, value in zip(keys.unbind(1), values.unbind(1)):
        states.append(state := state + key * (value - (key * state).sum(-1))[:, None])
    return torch.stack(states, 1)


def reference(state, keys, values):
    return steps(state, keys, values)[:, -1]


def after_each_pair(state, keys, values):
    return steps(state, keys, values)[:, 1::2]


@triton.jit
def in_pairs(STATE, KEYS, VALUES, OUT, LENGTH, WIDTH: tl.constexpr, WRONG_AT: tl.constexpr):
    head, lanes = tl.program_id(0), tl.arange(0, WIDTH)
    state = tl.load(STATE + head * WIDTH + lanes)
    for step in range(0, LENGTH, 2):
        at = head * LENGTH + step
        first, second = tl.load(KEYS + at * WIDTH + lanes), tl.load(KEYS + (at + 1) * WIDTH + lanes)
        u = tl.load(VALUES + at) - tl.sum(first * state)
        overlap = tl.sum(first * second)
        if WRONG_AT >= 0:
            overlap = tl.where(step == WRONG_AT, 0.0, overlap)
        state += first * u + second * (tl.load(VALUES + at + 1) - tl.sum(second * state) - overlap * u)
    tl.store(OUT + head * WIDTH + lanes, state)


def with_a_kernel(stated=after_each_pair, name="state", wrong_at=-1):
    def production(state, keys, values):
        out = torch.empty_like(state)
        if stated:
            invariant(name, stated, state, keys, values)
        in_pairs[(HEADS,)](state, keys, values, out, keys.shape[1], WIDTH, wrong_at)
        return out

    return production


def in_python(state, keys, values):
    for own_keys, own_values in zip(keys.split(2, 1), values.split(2, 1)):
        before, (first, second) = state, own_keys.unbind(1)
        u, v = (own_values - (own_keys * state[:, None]).sum(-1)).unbind(1)
        state = state + first * u[:, None] + second * (v - (first * second).sum(-1) * u)[:, None]
        invariant(state, reference, before, own_keys, own_values)
    return state


def inputs(length):
    return [torch.randn(HEADS, WIDTH), torch.randn(HEADS, length, WIDTH) / 4, torch.randn(HEADS, length)]


def compare(production, length=24):
    return structeq.compare(reference, production, inputs(length), forward_only=True)


@pytest.mark.parametrize("length", [4, 64])
@pytest.mark.parametrize("production", [with_a_kernel(), in_python])
def test_the_chunks_of_the_delta_rule_are_proved(production, length):
    report = compare(production, length)
    assert report.verdict == "equivalent" and "not proved" not in str(report) and "not used" not in str(report)


def test_a_loop_that_is_too_long_to_unroll_needs_its_invariant(monkeypatch):
    monkeypatch.setattr("structeq.pipeline.proving._MAX_NODES_TO_UNROLL", 0)
    assert compare(with_a_kernel(stated=None)).verdict == "unknown"
    assert compare(with_a_kernel()).verdict == "equivalent"


@pytest.mark.parametrize("wrong_at", [0, 10, 22])
def test_an_invariant_hides_no_fault(wrong_at):
    report = compare(with_a_kernel(wrong_at=wrong_at))
    assert report.verdict == "different" and "was not proved" in str(report)


def with_a_wrong_row(*arguments):
    states = after_each_pair(*arguments)
    states[:, 5] = 0
    return states


@pytest.mark.parametrize(
    ("stated", "name", "words"),
    [
        (with_a_wrong_row, "state", "was not proved"),
        (steps, "state", "returns shape [3, 24, 4], and not [3, 12, 4]"),
        (after_each_pair, "total", "no outer loop of the next kernel carries a tensor named total"),
        (lambda state, keys, values: keys[3], "state", "cannot be traced on its arguments: IndexError"),
        (lambda *arguments: None, "state", "returns no tensor"),
    ],
)
def test_an_invariant_that_is_not_used_is_named(stated, name, words):
    report = compare(with_a_kernel(stated, name))
    assert report.verdict != "different" and words in " ".join(str(report).split())


def test_what_an_invariant_indexes_does_not_narrow_the_domain():
    def production(table, ids):
        rows = table[ids]
        invariant(rows, lambda table, ids: table[ids], table, ids)
        return rows

    given = [torch.randn(5), torch.randint(5, (7,))]
    assert structeq.compare(lambda table, ids: table[ids.clamp(-5, 4)], production, given).verdict != "equivalent"


def test_an_invariant_changes_nothing_of_the_program():
    def production(x):
        invariant(x, torch.Tensor.zero_, x)
        return x * 2

    assert structeq.compare(lambda x: x + x, production, [torch.randn(5)]).verdict == "equivalent"
    assert production(torch.ones(1)).item() == 2


def test_arguments_in_the_wrong_order_are_an_error():
    with pytest.raises(structeq.StructeqError, match="got a function and a Tensor"):
        structeq.compare(torch.sin, lambda x: invariant(reference, x) or x.sin(), [torch.randn(5)])
