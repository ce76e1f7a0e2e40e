"""The two-file convention, and what a comparison leaves behind."""

import copy
import random
import sys
import textwrap

import numpy as np
import pytest
import torch

import structeq
from structeq.options import Options
from structeq.pipeline import compare_pair
from structeq.programs.loading import FilePair

FUNCTION = """
def forward(x, w):
    return x @ w
def get_inputs():
    return [torch.randn(2, 3, requires_grad=True), torch.randn(3, 4, requires_grad=True)]
"""
LOSS = FUNCTION.replace("return x @ w", "return (x @ w).sum(), x.mean()")
MODULE = """
class Model(torch.nn.Module):
    def __init__(self, width):
        super().__init__()
        self.a = torch.nn.Parameter(torch.randn(width, 4))
        self.b = torch.nn.Parameter(torch.randn(width, 4))
    def forward(self, x):
        return (x @ self.a) * (x @ self.b).tanh()
def get_init_inputs():
    return [3]
def get_inputs():
    return [torch.randn(2, 3, requires_grad=True)]
"""
LINEAR = MODULE.replace(" * (x @ self.b).tanh()", "")


def unary(expression, example="torch.randn(4)", preamble=""):
    return f"{preamble}\ndef forward(x):\n    return {expression}\ndef get_inputs():\n    return [{example}]\n"


@pytest.fixture
def compare(write):
    def compare_sources(reference, production, **options):
        return structeq.compare_files(write("ref.py", reference), write("prod.py", production), **options)

    return compare_sources


FORMS = {
    "autograd function": (FUNCTION, "def forward(x, w):\n    return torch.mm(x, SCALE w)"),
    "autograd module": (
        MODULE,
        MODULE.replace("class Model", "class ModelNew").replace("(x @ self.a)", "torch.mm(x, SCALE self.a)"),
    ),
    "explicit functions, tuple": (
        FUNCTION,
        """
        def forward(x, w):
            return x @ w, {"x": x, "w": w}
        def backward(saved, g):
            return g @ saved["w"].T, SCALE saved["x"].T @ g
        """,
    ),
    "explicit module, dict": (
        LINEAR,
        """
        class ModelNew(torch.nn.Module):
            def __init__(self, width):
                super().__init__()
                self.a = torch.nn.Parameter(torch.zeros(width, 4))
                self.b = torch.nn.Parameter(torch.zeros(width, 4))
            def forward(self, x):
                return x @ self.a, x
            def backward(self, x, g):
                return {"x": g @ self.a.T, "a": SCALE x.T @ g}
        """,
    ),
    "loss function with a metric": (
        LOSS,
        """
        def forward_backward(x, w):
            y = x @ w
            g = torch.ones_like(y)
            return (y.sum(), x.mean()), (g @ w.T, SCALE x.T @ g)
        """,
    ),
    "loss module": (
        LINEAR.replace("(x @ self.a)", "(x @ self.a).sum()"),
        """
        class ModelNew(torch.nn.Module):
            def __init__(self, width):
                super().__init__()
                self.a = torch.nn.Parameter(torch.zeros(width, 4))
                self.b = torch.nn.Parameter(torch.zeros(width, 4))
            def forward_backward(self, x):
                g = x.new_ones(2, 4)
                return (x @ self.a).sum(), {"x": g @ self.a.T, "a": SCALE x.T @ g, "b": None}
        """,
    ),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("scale", "verdict"), [("", "equivalent"), ("2 * ", "different")])
def test_production_forms(compare, form, scale, verdict):
    reference, production = FORMS[form]
    assert compare(reference, production.replace("SCALE ", scale)).verdict == verdict


def test_model_new_wins_over_a_model_in_the_same_file(compare):
    production = MODULE + "class ModelNew(Model):\n    def forward(self, x):\n        return x @ self.a\n"
    assert compare(MODULE, MODULE).verdict == "equivalent"
    assert compare(MODULE, production).verdict == "different"


def test_backward_gets_one_gradient_per_differentiable_output(compare):
    reference = unary("x * 2, x.argmax(), x * 3", "torch.randn(4, requires_grad=True)")
    production = """
        def forward(x):
            return (x * 2, x.argmax(), x * 3), None
        def backward(saved, first, second):
            assert not torch.is_grad_enabled()
            return (first * 2 + second * 3,)
    """
    assert compare(reference, production).verdict == "equivalent"


@pytest.mark.parametrize(("index", "verdict"), [(1, "equivalent"), (0, "different")])
def test_inputs_may_be_lists_dicts_and_python_values(compare, index, verdict):
    source = """
        def forward(xs, named, scale):
            return xs[INDEX] * named["w"] * scale
        def get_inputs():
            return [[torch.ones(3), torch.ones(3, requires_grad=True)], {"w": torch.ones(3)}, 0.5]
    """
    assert compare(source.replace("INDEX", "1"), source.replace("INDEX", str(index))).verdict == verdict


@pytest.mark.parametrize(("gradient", "verdict"), [("g.T @ x", "equivalent"), ("g.T @ x.flip(1)", "different")])
def test_gradients_are_compared_back_through_convert_inputs(compare, gradient, verdict):
    production = f"""
        def convert_inputs(x, w):
            return x, w.T.contiguous()
        def forward(x, wt):
            return x @ wt.T, (x, wt)
        def backward(saved, g):
            x, wt = saved
            return g @ wt, {gradient}
    """
    report = compare(FUNCTION, production)
    assert report.verdict == verdict
    assert report.to_dict()["assumptions"] == []


@pytest.mark.parametrize(("order", "verdict"), [("ab", "equivalent"), ("ba", "different")])
def test_convert_state_dict(compare, order, verdict):
    production = f"""
        class ModelNew(torch.nn.Module):
            def __init__(self, width):
                super().__init__()
                self.fused = torch.nn.Parameter(torch.empty(width, 8))
            def forward(self, x):
                a, b = (x @ self.fused).chunk(2, -1)
                return a * b.tanh()
        def convert_state_dict(state):
            return dict(fused=torch.cat([state[name] for name in "{order}"], 1))
    """
    assert compare(MODULE, production).verdict == verdict


@pytest.mark.parametrize(("columns", "verdict"), [(":4", "equivalent"), ("1:5", "different")])
def test_convert_outputs(compare, columns, verdict):
    production = f"""
        def forward(x, w):
            return torch.nn.functional.pad(x @ w, (0, 2))
        def convert_outputs(y):
            return y[:, {columns}]
    """
    assert compare(FUNCTION, production).verdict == verdict


def test_final_values_are_compared_after_conversion(compare):
    reference = unary("x.mul_(2).sum()", "torch.randn(2, 3)")
    production = "def convert_inputs(x):\n    return [x.T.contiguous()]\ndef forward(xt):\n    return xt.{}(2).sum()"
    assert compare(reference, production.format("mul_")).verdict == "equivalent"
    assert compare(reference, production.format("mul")).verdict == "different"


def test_a_conversion_that_computes_is_an_assumption(compare):
    report = compare(unary("x.exp()"), unary("x", preamble="def convert_outputs(y):\n    return y.exp()"))
    assert report.verdict == "equivalent"
    assert any("conversion" in entry and "prod.py:3" in entry for entry in report.to_dict()["assumptions"])


@pytest.mark.parametrize(("donated", "verdict"), [([], "different"), (["x"], "equivalent"), (["x*"], "equivalent")])
def test_donated_inputs_may_be_overwritten(compare, donated, verdict):
    assert compare(unary("x * 2"), unary("x.mul_(2)", preamble=f"DONATED = {donated}")).verdict == verdict


@pytest.mark.parametrize(
    ("ranges", "verdict"), [({}, "different"), ({"x": (0, None)}, "equivalent"), ({"x": (-1, None)}, "different")]
)
def test_ranges(compare, ranges, verdict):
    report = compare(unary("x.abs()", "torch.rand(4)", f"RANGES = {ranges}"), unary("x * 1"))
    assert report.verdict == verdict


def test_parameters_pair_by_name_whatever_their_order_and_values(compare):
    production = MODULE.replace("self.a = ", "self.c = ").replace("self.b = ", "self.a = ")
    production = production.replace("self.c = ", "self.b = ").replace("randn(width", "zeros(width")
    assert compare(MODULE, production).verdict == "equivalent"


def test_renamed_parameters_pair_by_initial_value(compare):
    renamed = MODULE.replace("self.a", "self.up").replace("self.b", "self.gate")
    swapped = renamed.replace("(x @ self.up) * (x @ self.gate)", "(x @ self.gate) * (x @ self.up)")
    assert compare(MODULE, renamed).verdict == "equivalent"
    assert compare(MODULE, swapped).verdict == "different"


@pytest.mark.parametrize(("factor", "verdict"), [(2, "equivalent"), (3, "different")])
@pytest.mark.parametrize(
    "source", [unary("utils.scale(x)", preamble="import utils"), unary("__import__('utils').scale(x)")]
)
def test_each_file_has_its_own_siblings(write, source, factor, verdict):
    write("a/utils.py", "def scale(x):\n    return x * 2")
    write("b/utils.py", f"def scale(x):\n    return {factor} * x")
    path = list(sys.path)
    assert structeq.compare_files(write("a/model.py", source), write("b/model.py", source)).verdict == verdict
    assert "utils" not in sys.modules
    assert sys.path == path


def test_an_edited_sibling_is_read_again(write, compare):
    production = unary("x * FACTOR", preamble="from factors import FACTOR")
    for factor, verdict in [(2, "equivalent"), (3, "different")]:
        write("factors.py", f"FACTOR = {factor}")
        assert compare(unary("x * 2"), production).verdict == verdict


def test_production_may_import_the_reference(compare):
    assert compare(MODULE, "from ref import Model\nclass ModelNew(Model):\n    pass").verdict == "equivalent"


def test_overrides_apply_to_both_files_before_the_lines_that_use_them(compare):
    reference = unary("x.mean()", "torch.randn(SIZE)", "N = 2\nSIZE = 2 * N")
    report = compare(reference, unary("x.sum() / SIZE", preamble="N = 3\nSIZE = 2 * N"), overrides={"N": 5})
    assert report.verdict == "equivalent"
    assert "10" in report.to_dict()["shapes"]["x"]


def test_with_files_register_references(write, compare):
    write("kernels.py", "def double(x):\n    return torch.from_numpy(x.numpy() * 2)")
    extra = write("refs.py", "import kernels, structeq\nstructeq.reference_for(kernels.double)(lambda x: x * 2)")
    pair = unary("x * 2"), unary("double(x)", preamble="from kernels import double")
    assert compare(*pair, with_files=[extra]).verdict == "equivalent"
    assert compare(*pair).verdict == "unknown"


@pytest.mark.parametrize(("activation", "verdict"), [(torch.nn.Tanh, "equivalent"), (torch.nn.Sigmoid, "different")])
def test_pt2_files(tmp_path, write, activation, verdict):
    archive = tmp_path / "model.pt2"
    model = torch.nn.Sequential(torch.nn.Linear(3, 4), activation())
    torch.export.save(torch.export.export(model, (torch.randn(2, 3),)), archive)
    source = write(
        "source.py",
        """
        class Model(torch.nn.Sequential):
            def __init__(self):
                super().__init__(torch.nn.Linear(3, 4), torch.nn.Tanh())
        def get_inputs():
            return [torch.randn(2, 3)]
        """,
    )
    assert structeq.compare_files(source, archive).verdict == verdict
    assert structeq.compare_files(archive, source).verdict == verdict


def test_huge_tensors_are_never_allocated_and_tables_keep_their_values(compare):
    source = """
        N = 2**24  # the weight alone would take a petabyte
        class Model(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.linear = torch.nn.Linear(N, N)
                self.register_buffer("table", TABLE, persistent=False)
            def forward(self, x):
                return self.linear(x) * self.table[:, None]
        def get_inputs():
            return [torch.randn(N, 3, N)]
    """
    reference = source.replace("TABLE", "torch.arange(3.0)")
    assert compare(reference, source.replace("TABLE", "torch.tensor([0.0, 1.0, 2.0])")).verdict == "equivalent"
    assert compare(reference, source.replace("TABLE", "torch.tensor([0.0, 1.0, 3.0])")).verdict != "equivalent"


@pytest.mark.parametrize(
    ("target", "expression"),
    [
        ("torch.nn.functional.silu", "torch.nn.functional.silu(x)"),
        ("torch.nn.SiLU.forward", "torch.nn.SiLU()(x)"),
        ("torch.Tensor.tanh", "x.tanh()"),
        ("shared.act", "shared.act(x)"),
    ],
)
def test_a_monkeypatch_in_production_does_not_change_the_reference(write, compare, target, expression):
    write("shared.py", "def act(x):\n    return x.tanh()")
    before = torch.nn.functional.silu, torch.nn.SiLU.forward, torch.Tensor.tanh
    production = unary(expression, preamble=f"import shared\n{target} = lambda *args: args[-1].sin()")
    assert compare(unary(expression, preamble="import shared"), production).verdict == "different"
    assert before == (torch.nn.functional.silu, torch.nn.SiLU.forward, torch.Tensor.tanh)


def global_state():
    return {
        "dtype": torch.get_default_dtype(),
        "device": torch.get_default_device(),
        "grad": torch.is_grad_enabled(),
        "threads": torch.get_num_threads(),
        "deterministic": torch.are_deterministic_algorithms_enabled(),
        "precision": torch.get_float32_matmul_precision(),
        "generators": (torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()),
        "methods": (dict(vars(torch.Tensor)), getattr(torch.autograd.Function.apply, "__code__", None)),
    }


MEDDLING = """
    torch.manual_seed(7)
    torch.set_default_dtype(torch.float64)
    torch.set_grad_enabled(False)
    torch.set_num_threads(2)
    torch.use_deterministic_algorithms(True)
    torch.set_float32_matmul_precision("medium")
"""


def test_global_state_is_left_as_found(compare):
    before = global_state()
    assert compare(unary("x * 2"), unary("x * 3", preamble=textwrap.dedent(MEDDLING))).verdict == "different"
    assert global_state() == before


def test_global_state_is_left_as_found_after_an_error(compare):
    before = global_state()
    with pytest.raises(structeq.StructeqError, match="ZeroDivisionError"):
        compare(unary("x * 2"), unary("1 / 0", preamble=textwrap.dedent(MEDDLING)))
    assert global_state() == before


class Stateful(torch.nn.Module):
    def __init__(self, scale):
        super().__init__()
        self.linear, self.norm = torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3)
        self.scale, self.calls, self.history = scale, 0, []

    def forward(self, x):
        self.calls += 1
        self.history.append("called")
        self.last = self.norm(self.linear(x))
        return self.last * self.scale


@pytest.mark.parametrize("scale", [2, 3])
@pytest.mark.parametrize("evaluation", [False, True])
def test_the_callers_modules_and_inputs_are_left_as_found(scale, evaluation):
    models, x = [Stateful(2), Stateful(scale)], torch.randn(4, 3, requires_grad=True)
    for model in models:
        model.linear.weight.grad = torch.ones(3, 3)
    states, example = [copy.deepcopy(model.state_dict()) for model in models], x.detach().clone()
    weights = [model.linear.weight for model in models]

    report = structeq.compare(*models, [x], eval=evaluation)

    assert (report.verdict == "different") == (scale == 3)
    assert x.grad is None and torch.equal(x, example)
    for model, state, weight in zip(models, states, weights):
        torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
        assert model.linear.weight is weight and type(weight) is torch.nn.Parameter
        assert torch.equal(weight.grad, torch.ones(3, 3)) and model.linear.bias.grad is None
        assert all(module.training for module in model.modules())
        assert (model.calls, model.history, hasattr(model, "last")) == (0, [], False)


def test_the_sizes_for_a_hint_come_from_direct_imports_alone(write):
    write("deep.py", "DEPTH = 2")
    write("sizes.py", "from deep import DEPTH\nROWS = 3")
    source = "from sizes import DEPTH, ROWS\nforward = lambda x: x * DEPTH\nget_inputs = lambda: [torch.randn(ROWS)]"
    pair = FilePair(write("ref.py", source), write("prod.py", "forward = lambda x: x + x"), [], {})
    assert compare_pair(pair, Options()).passed and pair.sizes_of_inputs == ["ROWS"]
    assert pair.own_constants == {"ROWS": 3} and pair.constants == {"ROWS": 3, "DEPTH": 2}
