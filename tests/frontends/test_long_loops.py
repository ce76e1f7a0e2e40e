"""A kernel's long loop is traced once. Its graph is held against Triton's interpreter, and its proof against slips."""

import pytest
import torch

import structeq
from structeq.ir.scans import scans_in
from tests.logic.long_axes import is_proved
from tests.oracles import traced, unchecked

triton = pytest.importorskip("triton")

import triton.language as tl  # noqa: E402

from tests.looping_kernels import LOOPING  # noqa: E402

SHORT, LONG = 197, 16_389
SLIPS = [(name, slip) for name, entry in LOOPING.items() for slip in entry.slips]


def with_slip(name, slip):
    return lambda *inputs: LOOPING[name].production(slip, *inputs)


@pytest.mark.parametrize("name", LOOPING)
def test_a_loop_is_proved_and_does_what_its_graph_says(name):
    report = structeq.compare(LOOPING[name].reference, with_slip(name, ""), LOOPING[name].inputs(SHORT))
    assert report.verdict == "equivalent" and report.to_dict()["replay"]["ways"]


@pytest.mark.parametrize("name", LOOPING)
def test_a_longer_loop_has_no_more_nodes_and_is_proved(name):
    entry, production = LOOPING[name], with_slip(name, "")
    short, long = (traced(production, entry.inputs(length)).graph.nodes for length in (LONG // 4, LONG))
    assert scans_in(long) and len(long) < 1.5 * len(short)
    assert is_proved(entry.reference, production, entry.inputs(LONG))


@pytest.mark.parametrize(("name", "slip"), SLIPS)
def test_a_slip_is_refuted_and_is_not_proved_in_a_longer_loop(name, slip):
    entry, production = LOOPING[name], with_slip(name, slip)
    assert not is_proved(entry.reference, production, entry.inputs(LONG))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("structeq.pipeline.refuting.blame", lambda *arguments: [])
        assert unchecked(entry.reference, production, entry.inputs(SHORT)).verdict == "different"


@triton.jit
def through_memory(X, OUT, N, BEHIND):
    total = 0.0
    for step in range(N):
        tl.store(OUT + step + 1, tl.load(OUT + step + 1 - BEHIND) + tl.load(X + step))
        tl.debug_barrier()
        total += tl.load(OUT + step + 1)
    tl.store(OUT, total)


@pytest.mark.parametrize("behind", [0, 1])
def test_a_loop_that_reads_what_it_stored_is_unrolled(behind):
    def production(x):
        out = x.new_zeros(len(x) + 1)
        through_memory[(1,)](x, out, len(x), behind)
        return out[1:], out[0]

    def reference(x):
        return (x.cumsum(0), x.cumsum(0).sum()) if behind else (x.clone(), x.sum())

    inputs = [torch.randn(12)]
    assert not scans_in(traced(production, inputs).graph.nodes)
    assert unchecked(reference, production, inputs).verdict == "equivalent"


@triton.jit
def keeps_the_last(X, OUT, N):
    for step in range(N):
        tl.store(OUT, tl.load(X + step))


def test_the_last_trip_wins_an_address():
    def production(x):
        out = x.new_empty(())
        keeps_the_last[(1,)](x, out, len(x))
        return out

    report = unchecked(lambda x: x[-1].clone(), production, [torch.randn(40)])
    assert report.verdict == "equivalent" and "race" not in str(report)


@triton.jit
def unmasked_tail(X, OUT, N):
    for start in range(0, N, 8):
        at = start + tl.arange(0, 8)
        tl.store(OUT + at, 2 * tl.load(X + at, mask=at < N))


def test_a_stray_in_the_last_of_many_trips_is_named():
    def production(x):
        out = torch.empty_like(x)
        unmasked_tail[(1,)](x, out, len(x))
        return out

    report = unchecked(lambda x: 2 * x, production, [torch.randn(1_000_003)])
    assert report.verdict == "different" and "at offset 1,000,007" in str(report)


@triton.jit
def shared_rows(X, OUT, ROWS, STEP):
    for row in range(tl.program_id(0), ROWS, STEP):
        tl.store(OUT + row, tl.load(X + row) + tl.program_id(0))


def test_programs_race_in_different_trips():
    def production(x):
        out = torch.empty_like(x)
        shared_rows[(4,)](x, out, len(x), 3)
        return out

    report = unchecked(lambda x: x + torch.arange(len(x)) % 3, production, [torch.randn(600)])
    assert report.verdict == "different" and "race" in str(report)


@triton.jit
def halving(X, OUT, N):
    total, at = 0.0, N
    for _ in range(11):
        at //= 2
        total += tl.load(X + at)
    tl.store(OUT, total)


def test_an_offset_that_grows_unevenly_is_followed():
    def production(x):
        out = x.new_empty(())
        halving[(1,)](x, out, len(x))
        return out

    def reference(x):
        return sum(x[len(x) >> halvings] for halvings in range(1, 12))

    assert unchecked(reference, production, [torch.randn(4096)]).verdict == "equivalent"


@triton.jit
def summed_in(X, OUT, N, TYPE: tl.constexpr):
    total = tl.zeros([8], TYPE)
    for start in range(0, N, 8):
        total += tl.load(X + start + tl.arange(0, 8)).to(TYPE)
    tl.store(OUT + tl.arange(0, 8), total.to(tl.bfloat16))


@pytest.mark.parametrize(("kind", "is_listed"), [(tl.float32, False), (tl.bfloat16, True)])
def test_a_narrow_accumulator_is_listed(kind, is_listed):
    def production(x):
        out = x.new_empty(8)
        summed_in[(1,)](x, out, x.numel(), kind)
        return out

    report = unchecked(lambda x: x.sum(0), production, [torch.randn(5000, 8, dtype=torch.bfloat16)])
    assert report.verdict == "equivalent"
    assert any("accumulates in bfloat16" in str(entry) for entry in report.to_dict()["numerics"]) == is_listed


def test_a_closed_form_is_no_hazard_of_the_programs():
    entry = LOOPING["softmax"]
    report = unchecked(entry.reference, with_slip("softmax", ""), entry.inputs(LONG))
    assert report.verdict == "equivalent" and not report.to_dict()["numerics"]


@triton.jit
def recurrent(X, OUT, N, SPELLING: tl.constexpr):
    state = 0.0
    for step in range(N):
        x = tl.load(X + step)
        if SPELLING == "plain":
            state = tl.sin(state + x) * 2
        elif SPELLING == "other":
            state = tl.sin(x + state) + tl.sin(x + state)
        elif SPELLING == "wrong at one trip":
            state = tl.sin(state + x) * tl.where(step == 2000, 1.0, 2.0)
        else:
            state = tl.sin(state + x) * 2 * state / state
    tl.store(OUT, state)


@pytest.mark.parametrize(
    ("spelling", "level"),
    [("plain", "structural"), ("other", "algebraic"), ("wrong at one trip", None), ("0 / 0", None)],
)
def test_two_loops_are_proved_in_lockstep(spelling, level):
    def program(own):
        def run(x):
            out = x.new_empty(())
            recurrent[(1,)](x, out, len(x), own)
            return out

        return run

    inputs = [torch.randn(5000)]
    assert is_proved(program("plain"), program(spelling), inputs) == bool(level)
    assert not level or unchecked(program("plain"), program(spelling), inputs).level == level
