"""Parameters whose names differ pair by how they are initialised."""

import math
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import structeq

X = [torch.randn(3, 4)]


def module(construct, forward):
    """A class whose constructor sets the attributes that `construct` returns."""

    class Made(nn.Module):
        def __init__(self):
            super().__init__()
            for name, value in construct().items():
                if type(value) is tuple:
                    self.register_buffer(name, value[0])
                else:
                    setattr(self, name, value)

        def forward(self, x):
            return forward(self, x)

    return Made


def parameter(tensor):
    return nn.Parameter(tensor.detach())


def notes(report):
    return " ".join(report.to_dict()["assumptions"] + report.to_dict()["hints"])


def linears():
    return nn.Linear(4, 4, bias=False), nn.Linear(4, 4, bias=False)


def weights():
    return [linear.weight.detach() for linear in linears()]


def copied_in():
    fused = torch.empty(8, 4)
    fused[:4], fused[4:] = weights()
    return fused


def initialised_by_hand():
    fused = torch.empty(2, 4, 4)
    for part in fused:
        nn.init.uniform_(part, -1 / math.sqrt(4), 1 / math.sqrt(4))
    return fused


GATED = module(lambda: dict(zip(("gate", "up"), linears())), lambda m, x: m.gate(x).tanh() * m.up(x))
ORDER = [0, 4, 1, 5, 2, 6, 3, 7]
LAYOUTS = {  # how the two weights are fused, and how they are taken apart
    "cat": (lambda: torch.cat(weights()), lambda w: w.chunk(2)),
    "cat, transposed": (lambda: torch.cat(weights()).t().contiguous(), lambda w: w.t().chunk(2)),
    "stacked": (lambda: torch.stack(weights(), 2), lambda w: w.unbind(2)),
    "padded": (lambda: F.pad(torch.cat(weights()), (0, 3)), lambda w: w[:, :4].chunk(2)),
    "padded by cat": (lambda: torch.cat([*weights(), torch.zeros(2, 4)]), lambda w: w[:8].chunk(2)),
    "interleaved": (lambda: torch.cat(weights())[torch.tensor(ORDER)], lambda w: (w[::2], w[1::2])),
    "copied in": (copied_in, lambda w: w.chunk(2)),
    "initialised by hand": (initialised_by_hand, lambda w: w.unbind(0)),
    "scaled after a transpose": (lambda: torch.cat(weights()).t() * 1.0, lambda w: w.t().chunk(2)),
}


def fused(layout, step=1):
    fuse, split = LAYOUTS[layout]

    def forward(m, x):
        gate, up = split(m.fused)[::step]
        return F.linear(x, gate).tanh() * F.linear(x, up)

    return module(lambda: {"fused": parameter(fuse())}, forward)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_constructor_may_move_elements(layout):
    report = structeq.compare(GATED, fused(layout), X)
    assert report.verdict == "equivalent"
    assert {"gate.weight.grad", "up.weight.grad"} <= set(report.to_dict()["compared"])
    assert ("training keeps the padding" in notes(report)) == ("padded" in layout)
    assert structeq.run(GATED, fused(layout), X, within=16).passed


@pytest.mark.parametrize("layout", ["cat, transposed", "copied in"])
def test_moved_weights_that_are_mixed_up_differ(layout):
    assert structeq.compare(GATED, fused(layout, step=-1), X).verdict == "different"


@pytest.mark.parametrize(("step", "verdict"), [(1, "equivalent"), (-1, "different")])
def test_modules_that_exist_already_pair_by_value(step, verdict):
    made = []
    for cls in (GATED, fused("cat, transposed", step)):
        torch.manual_seed(5)
        made.append(cls())
    assert structeq.compare(*made, X).verdict == verdict


def test_a_constructor_may_split_a_weight():
    reference = module(lambda: {"both": nn.Linear(4, 6, bias=False)}, lambda m, x: m.both(x))
    production = module(
        lambda: dict(zip("ab", (parameter(part.clone()) for part in nn.Linear(4, 6, bias=False).weight.chunk(2)))),
        lambda m, x: torch.cat([x @ m.a.T, x @ m.b.T], 1),
    )
    assert structeq.compare(reference, production, X).verdict == "equivalent"


def test_bounds_that_differ_in_a_doubles_last_bit_are_one_initialisation():
    def construct():
        made = {"w": nn.Parameter(torch.empty(5, 7)), "b": nn.Parameter(torch.empty(5))}
        for tensor in made.values():
            nn.init.uniform_(tensor, -(7**-0.5) * (1 + 2e-16), 7**-0.5)
        return made

    reference = module(lambda: {"linear": nn.Linear(7, 5)}, lambda m, x: m.linear(x))
    production = module(construct, lambda m, x: F.linear(x, m.w, m.b))
    assert structeq.compare(reference, production, [torch.randn(2, 7)]).verdict == "equivalent"


def test_a_narrower_copy_pairs_and_its_rounding_is_reported():
    reference = module(lambda: {"w": nn.Parameter(torch.randn(4, 5))}, lambda m, x: x @ m.w)
    production = module(lambda: {"t": parameter(torch.randn(4, 5).half().t())}, lambda m, x: x @ m.t.T.float())
    report = structeq.compare(reference, production, X, forward_only=True)
    assert report.verdict == "equivalent"
    problems = [entry["problem"] for entry in report.to_dict()["numerics"]]
    assert problems == ["production keeps w in float16, and the reference in float32"]
    rounding = module(lambda: {"w": nn.Parameter(torch.randn(4, 5))}, lambda m, x: x @ m.w.half().float())
    assert not structeq.compare(rounding, production, X, forward_only=True).to_dict()["numerics"]


TWO_NORMS = module(lambda: {"a": nn.RMSNorm(4, 1e-5), "b": nn.RMSNorm(4, 1e-5)}, lambda m, x: m.b(m.a(x).relu()))


@pytest.mark.parametrize(("names", "verdict"), [("pq", "equivalent"), ("qp", "different")])
def test_tensors_that_start_out_alike_pair_in_order(names, verdict):
    production = module(
        lambda: {name: nn.Parameter(torch.ones(4)) for name in names},
        lambda m, x: F.rms_norm(F.rms_norm(x, (4,), m.p, 1e-5).relu(), (4,), m.q, 1e-5),
    )
    report = structeq.compare(TWO_NORMS, production, X)
    assert report.verdict == verdict
    assert f"order of their creation: {names[0]} with a.weight, {names[1]} with b.weight" in notes(report)


def test_the_order_is_that_of_creation_and_not_of_the_state_dict():
    reference = module(
        lambda: {"a": nn.RMSNorm(4, 1e-5), "scale": nn.Parameter(torch.ones(4))}, lambda m, x: m.a(x).relu() * m.scale
    )
    production = module(
        lambda: {"p": nn.Parameter(torch.ones(4)), "q": nn.Parameter(torch.ones(4))},
        lambda m, x: F.rms_norm(x, (4,), m.p, 1e-5).relu() * m.q,
    )
    assert structeq.compare(reference, production, X).verdict == "equivalent"


@pytest.mark.parametrize(("momentum", "verdict"), [(0.1, "equivalent"), (0.2, "different")])
def test_buffers_pair_with_buffers_and_their_final_values_are_compared(momentum, verdict):
    def construct():
        made = {"mean": (torch.zeros(1, 4),), "var": (torch.ones(1, 4),), "count": (torch.tensor(0),)}
        return made | {"gain": nn.Parameter(torch.ones(4)), "shift": nn.Parameter(torch.zeros(4))}

    def forward(m, x):
        m.count.add_(1)
        return F.batch_norm(x, m.mean[0], m.var[0], m.gain, m.shift, True, momentum)

    reference = module(lambda: {"bn": nn.BatchNorm1d(4)}, lambda m, x: m.bn(x))
    assert structeq.compare(reference, module(construct, forward), X).verdict == verdict


def test_a_name_may_mean_another_tensor_in_production():
    def construct():
        linear = nn.Linear(4, 4)
        return {"weight": linear.weight, "bias": linear.bias, "extra": nn.Parameter(torch.randn(4))}

    reference = module(
        lambda: {"linear": nn.Linear(4, 4), "bias": nn.Parameter(torch.randn(4))},
        lambda m, x: m.linear(x).relu() + m.bias,
    )
    production = module(construct, lambda m, x: F.linear(x, m.weight, m.bias).relu() + m.extra)
    assert structeq.compare(reference, production, X).verdict == "equivalent"


LINEAR = module(lambda: {"linear": nn.Linear(4, 4, bias=False)}, lambda m, x: m.linear(x))


def with_a_copy(name, wrap):
    def construct():
        linear = nn.Linear(4, 4, bias=False)
        return {name: linear, "copy": wrap(linear.weight.detach().t().contiguous())}

    return module(construct, lambda m, x: x @ m.copy)


@pytest.mark.parametrize("wrap", [parameter, lambda t: (t,), lambda t: t], ids=["parameter", "buffer", "attribute"])
def test_a_copy_of_a_weight_that_pairs_by_name_is_stale(wrap):
    report = structeq.compare(LINEAR, with_a_copy("linear", wrap), X, forward_only=True)
    assert report.verdict == "different"
    assert "--pin linear.weight" in notes(report)


def test_a_stale_copy_is_right_at_the_initial_value():
    report = structeq.compare(LINEAR, with_a_copy("linear", parameter), X, forward_only=True, pin=["linear.weight"])
    assert report.verdict == "equivalent"


def test_two_renamed_copies_are_assumed_to_be_kept_in_step():
    report = structeq.compare(LINEAR, with_a_copy("renamed", parameter), X)
    assert report.verdict == "equivalent"
    assert "kept in step" in notes(report)


def test_a_name_and_a_shape_outweigh_the_constructor():
    def transposed(rows):
        reference = module(lambda: {"w": nn.Parameter(torch.randn(rows, 4))}, lambda m, x: x @ m.w.T)
        production = module(lambda: {"w": parameter(torch.randn(rows, 4).T.contiguous())}, lambda m, x: x @ m.w)
        return structeq.compare(reference, production, X)

    assert transposed(5).verdict == "equivalent"
    square = transposed(4)
    assert square.verdict == "different"
    assert "w pairs by name, although" in notes(square)


@pytest.mark.parametrize(
    "made", [lambda: weights()[0] * 2, lambda: weights()[1], lambda: torch.cat([weights()[0], torch.randn(1, 4)])]
)
def test_state_that_nothing_pairs_with_is_an_error(made):
    production = module(lambda: {"w": parameter(made())}, lambda m, x: x @ m.w[:4].T)
    with pytest.raises(structeq.StructeqError, match=r"pairs with the reference's linear\.weight"):
        structeq.compare(LINEAR, production, X)


@pytest.mark.slow
def test_a_repro_script_moves_the_weights_too(write, tmp_path):
    source = """
        class Model(torch.nn.Module):
            def __init__(self):
                super().__init__()
                {}
            def forward(self, x):
                return {}
        def get_inputs():
            return [torch.randn(2, 3)]
        """
    reference = write("ref.py", source.format("self.w = torch.nn.Parameter(torch.randn(4, 3))", "x @ self.w.T"))
    moved = "t = torch.zeros(3, 5); t[:, :4] = torch.randn(4, 3).T; self.t = torch.nn.Parameter(t)"
    production = write("prod.py", source.format(moved, "x @ self.t[:, :4] * 2"))
    script = structeq.compare_files(reference, production).save_repro(tmp_path / "repro.py")
    write("prod.py", source.format(moved, "x @ self.t[:, :4]"))
    assert subprocess.run([sys.executable, script], capture_output=True).returncode == 0
