"""The audit of what a proof over the reals hides."""

import pytest
import torch
import torch.nn.functional as F

import structeq
from structeq.runtime.switches import switches_on


def entries(reference, production, dtype=torch.float32):
    report = structeq.compare(reference, production, [torch.rand(4, 8, dtype=dtype)], ranges={"x": (0, None)})
    assert report.verdict == "equivalent"
    return report.to_dict()["numerics"]


def running_sum(x):
    total = torch.zeros_like(x[0])
    for row in x:
        total = total + row
    return total


# The precise spelling, then the worse one.
WORSE = {
    "cast": ("rounding", lambda x: x * 3, lambda x: (x.bfloat16() * 3).float()),
    "float16": ("overflow", lambda x: x * 3, lambda x: (x * 3).half().float()),
    "softmax": ("overflow", lambda x: x.softmax(1), lambda x: x.exp() / x.exp().sum(1, True)),
    "log_softmax": ("overflow", lambda x: x.log_softmax(1), lambda x: x.softmax(1).log()),
    "log1p": ("cancellation", lambda x: x.log1p(), lambda x: (x + 1).log()),
    "expm1": ("cancellation", lambda x: (-x).expm1(), lambda x: (-x).exp() - 1),
    "variance": ("cancellation", lambda x: x.var(1, False), lambda x: (x * x).mean(1) - x.mean(1) ** 2),
}


@pytest.mark.parametrize("name", WORSE)
def test_only_the_worse_side_gets_an_entry(name):
    kind, precise, worse = WORSE[name]
    assert [entry["kind"] for entry in entries(precise, worse)] == [kind]
    assert entries(worse, precise) == []


@pytest.mark.parametrize(
    ("reference", "production"),
    [
        (lambda x: x.sigmoid(), lambda x: 1 / (1 + (-x).exp())),
        (lambda x: x.softmax(1), lambda x: (x - x.logsumexp(1, True)).exp()),
        (lambda x: x.exp() * 2, lambda x: x.exp() + x.exp()),
        (lambda x: F.silu(x), lambda x: (x.double() * x.double().sigmoid()).float()),
        (lambda x: x.sum(0), running_sum),
    ],
)
def test_an_equally_precise_production_gets_none(reference, production):
    assert entries(reference, production) == []


def test_a_narrow_accumulator_is_reported_where_it_is_made():
    (entry,) = entries(lambda x: x.sum(0), running_sum, torch.bfloat16)
    assert entry["production"]["source"] == "total = torch.zeros_like(x[0])"
    assert "accumulates in bfloat16" in entry["problem"] and entry["instead"] == "rounds once, at the end"


@pytest.mark.parametrize("order", [1, -1])
def test_rounding_that_decides_something_counts_on_either_side(order):
    programs = [lambda x: x - x.bfloat16(), lambda x: x - x][::order]
    assert [entry["kind"] for entry in entries(*programs)] == ["rounding"]


def test_the_worst_comes_first():
    def production(x):
        small = (x + 1).log()
        return small + x.exp() / x.exp().sum(1, True)

    kinds = [entry["kind"] for entry in entries(lambda x: x.log1p() + x.softmax(1), production)]
    assert kinds == ["overflow", "cancellation"]


def test_strict_numerics_and_waivers():
    def reference(x):
        return x * 3

    def narrow(x):
        return (x.bfloat16() * 3).float()

    def waived(x):
        return (x.bfloat16() * 3).float()  # structeq: accept rounding

    inputs = [torch.randn(3)]
    assert structeq.assert_equivalent(reference, narrow, inputs).passed
    with pytest.raises(AssertionError, match="numerics are strict"):
        structeq.assert_equivalent(reference, narrow, inputs, strict_numerics=True)
    report = structeq.assert_equivalent(reference, waived, inputs, strict_numerics=True)
    assert report.to_dict()["numerics"] == [] and "is accepted" in str(report)


def audited(reference, production, *inputs, **options):
    report = structeq.compare(reference, production, list(inputs), **options)
    assert report.verdict == "equivalent", report
    return [(entry["production"]["source"], entry["problem"]) for entry in report.to_dict()["numerics"]]


def chunked(step, dtype):
    def production(a, b):
        total = torch.zeros(3, 2, dtype=dtype)
        for left, right in zip(a.to(dtype).chunk(4), b.to(dtype).chunk(4)):
            total = step(total, left, right)
        return total.bfloat16()

    return production


ACCUMULATIONS = {
    "addmm_": lambda total, a, b: total.addmm_(a.T, b),
    "addmm": lambda total, a, b: torch.addmm(total, a.T, b),
    "out": lambda total, a, b: torch.addmm(total, a.T, b, out=total),
    "baddbmm_": lambda total, a, b: total[None].baddbmm_(a.T[None], b[None])[0],
    "addbmm_": lambda total, a, b: total.addbmm_(a.T[None], b[None]),
    "addcmul_": lambda total, a, b: total.addcmul_(a.T, b),
    "addr_": lambda total, a, b: total.addr_(a[0], b[0]),
    "index_add_": lambda total, a, b: total.index_add_(0, torch.arange(3), a.T @ b),
    "second operand": lambda total, a, b: a.T @ b + total,
    "sub_": lambda total, a, b: total.sub_(-a.T @ b),
    "widened for each step": lambda total, a, b: (total.float() + a.T.float() @ b.float()).to(total.dtype),
    "rescaled": lambda total, a, b: total.mul_(2).div_(2).addmm_(a.T, b),
    "foreach": lambda total, a, b: torch._foreach_add([total], [a.T @ b])[0],
}


@pytest.mark.parametrize("name", ACCUMULATIONS)
def test_every_spelling_of_a_narrow_accumulator(name):
    inputs = torch.randn(4, 3).bfloat16(), torch.randn(4, 2).bfloat16()
    ((line, problem),) = audited(lambda a, b: a.T @ b, chunked(ACCUMULATIONS[name], torch.bfloat16), *inputs)
    assert line == "total = torch.zeros(3, 2, dtype=dtype)" and "accumulates in bfloat16" in problem
    assert audited(lambda a, b: a.T @ b, chunked(ACCUMULATIONS[name], torch.float32), *inputs) == []


def test_chunks_that_are_written_once_do_not_accumulate():
    def production(a, b):
        out = a.new_zeros(4, 2)
        for rows, part in zip(a.chunk(4), out.chunk(4)):
            part.addmm_(rows, b)
        return out

    assert audited(torch.mm, production, torch.randn(4, 3).bfloat16(), torch.randn(3, 2).bfloat16()) == []


def test_autograd_accumulates_for_a_loop_over_chunks():
    def production(x, weight):
        return torch.cat([rows @ weight for rows in x.chunk(4)])

    inputs = torch.randn(8, 3).bfloat16(), torch.randn(3, 2).bfloat16().requires_grad_()
    ((_, problem),) = audited(lambda x, weight: x @ weight, production, *inputs)
    assert "accumulates in bfloat16" in problem


@pytest.mark.parametrize(
    ("dtype", "rows", "count"), [(torch.bfloat16, 1000, 1), (torch.bfloat16, 200, 0), (torch.float32, 1000, 0)]
)
def test_indices_that_pass_through_floats(dtype, rows, count):
    def production(table, ids):
        stored = ids.to(dtype)
        return table[stored.long()]

    found = audited(lambda table, ids: table[ids], production, torch.randn(rows, 2), torch.randint(rows, (4,)))
    assert [line for line, _ in found] == ["stored = ids.to(dtype)"] * count


# The exact spelling, one that rounds before it decides, and a near miss of that which does not.
DECISIONS = {
    "quotient": (lambda x, i: i // 4, lambda x, i: (i / 12 * 3).floor().long(), lambda x, i: (i / 4).floor().long()),
    "count": (
        lambda x, i: (x > 0).sum(),
        lambda x, i: (x > 0).bfloat16().sum().long(),
        lambda x, i: (x > 0).float().sum().long(),
    ),
    "equal integers": (
        lambda x, i: i == i.flip(0),
        lambda x, i: i.half() == i.flip(0).half(),
        lambda x, i: i.float() == i.flip(0).float(),
    ),
    "positions": (
        lambda x, i: torch.arange(300) < i[0],
        lambda x, i: torch.arange(300).bfloat16().float() < i[0].float(),
        lambda x, i: torch.arange(300).half().float() < i[0].float(),
    ),
    "round trip": (lambda x, i: x.floor(), lambda x, i: (x / 49 * 49).floor(), lambda x, i: (x / 4 * 4).floor()),
    "fixed indices": (
        lambda x, i: x[torch.arange(205) // 41],
        lambda x, i: x[(torch.arange(205) * (5 / 205)).long()],
        lambda x, i: x[(torch.arange(205) // 41).float().long()],
    ),
    "argmax": (lambda x, i: x.argmax(1), lambda x, i: x.sigmoid().argmax(1), lambda x, i: (2 * x).argmax(1)),
    "topk": (lambda x, i: x.topk(2)[1], lambda x, i: x.softmax(1).topk(2)[1], lambda x, i: (x / 2).topk(2)[1]),
    "sort": (lambda x, i: x.argsort(1), lambda x, i: x.log_softmax(1).argsort(1), lambda x, i: (x * 4).argsort(1)),
    "narrowed": (
        lambda x, i: x.argmax(1),
        lambda x, i: (x.bfloat16() * 2).argmax(1),
        lambda x, i: x.double().argmax(1),
    ),
    "comparison": (lambda x, i: x == x, lambda x, i: x.exp() > 0, lambda x, i: x * x >= 0),
}


@pytest.mark.parametrize("name", DECISIONS)
def test_rounding_before_a_decision(name):
    exact, rounding, near_miss = DECISIONS[name]
    inputs, options = (torch.randn(40, 8), torch.arange(4)), {"ranges": {"i": (0, 5000)}}
    assert audited(exact, rounding, *inputs, **options) != []
    assert audited(exact, near_miss, *inputs, **options) == []
    assert audited(rounding, rounding, *inputs, **options) == []


def test_a_ranking_is_reported_where_it_reads_a_value_that_has_other_uses():
    def production(x):
        gates = x.sigmoid()
        return gates, gates.argmax(1)

    ((line, _),) = audited(lambda x: (x.sigmoid(), x.argmax(1)), production, torch.randn(3, 4))
    assert line == "return gates, gates.argmax(1)"


PRODUCTS = """
    {at_import}
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            {in_constructor}
        def forward(self, a):
            {in_call}
            return torch.conv1d(a, a), a.half() @ a.half(), a @ a
    def get_inputs():
        return [torch.randn(2, 2, 2)]
"""


@pytest.mark.parametrize(
    ("place", "theirs", "own"),
    [
        ("at_import", "pass", "torch.backends.cuda.matmul.allow_tf32 = True"),
        ("in_constructor", "pass", "torch.set_float32_matmul_precision('high')"),
        ("in_call", "pass", "torch.backends.cuda.matmul.fp32_precision = 'tf32'"),
        ("at_import", "pass", "torch.backends.fp32_precision = 'tf32'"),
        ("at_import", "pass", "torch.backends.cuda.matmul.allow_fp16_accumulation = True"),
        ("at_import", "torch.backends.cudnn.allow_tf32 = False", "torch.backends.cudnn.allow_tf32 = True"),
    ],
)
def test_switches_for_reduced_precision(write, place, theirs, own):
    def lines(*statements):
        idle = dict.fromkeys(["at_import", "in_constructor", "in_call"], "pass")
        first, second = (PRODUCTS.format(**idle | {place: statement}) for statement in statements)
        report = structeq.compare_files(write("ref.py", first), write("prod.py", f"    import math{second}"))
        assert report.verdict == "equivalent", report
        return [entry["production"]["source"] for entry in report.to_dict()["numerics"]]

    before = switches_on()
    assert lines(theirs, own) == [own]
    assert lines(own, own) == lines(own, theirs) == []
    assert switches_on() == before


@pytest.mark.parametrize("name", ["gt", "ge", "lt", "le", "eq"])
@pytest.mark.parametrize("threshold", [1.2, 1.3, 1.25])
def test_a_threshold_has_an_entry_if_rounding_it_changes_a_comparison(name, threshold):
    def narrow(x):
        return getattr(x, name)(threshold)

    def wide(x):
        return getattr(x.float(), name)(threshold)

    every_value = torch.arange(1, 2, 2**-7).bfloat16()
    differs = not torch.equal(narrow(every_value), wide(every_value))
    assert len(entries(wide, narrow, torch.bfloat16)) == len(entries(narrow, wide, torch.bfloat16)) == differs
    assert entries(narrow, narrow, torch.bfloat16) == []


@pytest.mark.parametrize(("bound", "vanishes"), [(1e-9, True), (1e-3, False)])
def test_a_bound_that_rounds_to_zero(bound, vanishes):
    found = entries(lambda x: x.float().clamp(min=bound).log(), lambda x: x.clamp(min=bound).float().log(), torch.half)
    assert [entry["kind"] for entry in found] == ["rounding"] * vanishes
