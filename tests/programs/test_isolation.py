"""What one side changes stays in force for that side, and never reaches the other."""

import os
import sys
import textwrap

import pytest
import torch

import structeq
from structeq.options import Options
from structeq.pipeline import compare_pair
from structeq.programs.loading import FilePair

SHARED = """
import dataclasses
SCALE = 2
TABLE = {"act": torch.tanh}
STEPS = [1]
WEIGHT = torch.ones(4)
@dataclasses.dataclass
class Config:
    scale: int = 2
@dataclasses.dataclass(slots=True)
class Slotted:
    scale: int = 2
CONFIG, SLOTTED = Config(), Slotted()
class Plain:
    scale = 2
class Derived(Plain):
    pass
def scaled(x, by=2, *, more=1):
    return x * by * more
def closure(by=2):
    def get():
        return by
    def put(new):
        nonlocal by
        by = new
    return get, put
get, put = closure()
"""
MODEL = """
import math, os, shared, structeq
import torch.nn.functional as F
class {name}(torch.nn.Module):
    def __init__(self, config):
        super().__init__()
        self.config, self.act = config, torch.nn.Tanh()
        {constructor}
    def forward(self, x):
        {forward}
        return {expression}
def get_init_inputs():
    return [shared.CONFIG]
def get_inputs():
    return [torch.randn(4, requires_grad=True)]
{top}
"""
# It makes structeq trace the reference again, once production has been built.
REGISTRATION = "structeq.reference_for(shared.closure)(lambda: None)"
CHANGES = {
    "torch function": ("F.silu(x)", "F.silu = torch.sin"),
    "function that capture replaces": ("x * F.one_hot(torch.tensor(1), 4)", "F.one_hot = lambda *args: 1"),
    "method": ("self.act(x)", "torch.nn.Tanh.forward = lambda self, x: x.sin()"),
    "op": ("torch.ops.aten.tanh(x)", "torch.ops.aten.tanh = torch.ops.aten.sin"),
    "constant": ("x * shared.SCALE", "shared.SCALE = 3"),
    "standard library": ("x * math.tau", "math.tau = 6.0"),
    "registry": ("shared.TABLE['act'](x)", "shared.TABLE['act'] = torch.sin"),
    "list": ("x * len(shared.STEPS)", "shared.STEPS.append(1)"),
    "tensor": ("x * shared.WEIGHT", "shared.WEIGHT.data.fill_(3)"),
    "inherited attribute": ("x * shared.Derived.scale", "shared.Derived.scale = 3"),
    "code": ("shared.scaled(x)", "shared.scaled.__code__ = (lambda x, by, *, more: x).__code__"),
    "defaults": ("shared.scaled(x)", "shared.scaled.__defaults__ = (3,)"),
    "keyword defaults": ("shared.scaled(x)", "shared.scaled.__kwdefaults__['more'] = 3"),
    "closure": ("x * shared.get()", "shared.put(3)"),
    "argument": ("x * self.config.scale", "shared.CONFIG.scale = 3"),
    "slot": ("x * shared.SLOTTED.scale", "shared.SLOTTED.scale = 3"),
    "global hook": ("self.act(x)", "torch.nn.modules.module.register_module_forward_hook(lambda m, x, y: y * 2)"),
    "variable": ("x * len(os.environ.get('STRUCTEQ_TEST', 'a'))", "os.environ['STRUCTEQ_TEST'] = 'ab'"),
    "setting": ("x * (1 + torch.backends.cudnn.benchmark)", "torch.backends.cudnn.benchmark = True"),
}


def model(name, expression, **statements):
    parts = dict.fromkeys(("top", "constructor", "forward"), "pass") | statements
    return MODEL.format(name=name, expression=expression, **parts)


@pytest.fixture
def compare(write):
    """In this process, so that whatever is left behind shows."""

    def compare_sources(reference, production):
        write("shared.py", SHARED)
        pair = FilePair(write("ref.py", reference), write("prod.py", production), [], {})
        return compare_pair(pair, Options(blames=False))

    return compare_sources


@pytest.fixture(autouse=True)
def nothing_is_left():
    def state():
        tables = (torch.nn.functional, torch.nn.Tanh, torch.nn.modules.module, sys.modules["math"])
        hooks = dict(torch.nn.modules.module._global_forward_hooks)
        return [dict(vars(table)) for table in tables], hooks, "STRUCTEQ_TEST" in os.environ, torch.ops.aten.tanh

    before = state()
    yield
    assert state() == before
    assert torch.equal(torch.zeros(1).tanh(), torch.zeros(1)) and not torch.backends.cudnn.benchmark


@pytest.mark.parametrize("change", CHANGES)
def test_what_a_constructor_changes_does_not_reach_the_reference(compare, change):
    expression, statement = CHANGES[change]
    production = model("ModelNew", expression, constructor=statement, top=REGISTRATION)
    assert compare(model("Model", expression), production).verdict == "different"


@pytest.mark.parametrize("moment", ["top", "forward"])
@pytest.mark.parametrize("change", ["method", "argument"])
def test_nor_what_an_import_or_a_call_changes(compare, change, moment):
    expression, statement = CHANGES[change]
    assert (
        compare(model("Model", expression), model("ModelNew", expression, **{moment: statement})).verdict == "different"
    )


@pytest.mark.parametrize("moment", ["top", "constructor"])
@pytest.mark.parametrize("change", ["torch function", "constant"])
def test_what_the_reference_changes_does_not_reach_production(compare, change, moment):
    expression, statement = CHANGES[change]
    assert (
        compare(model("Model", expression, **{moment: statement}), model("ModelNew", expression)).verdict == "different"
    )


@pytest.mark.parametrize("change", ["list", "tensor", "global hook"])
def test_the_same_change_on_both_sides_is_proved(compare, change):
    """The reference is built more often than production, and a change must not add up."""
    expression, statement = CHANGES[change]
    reference, production = (model(name, expression, constructor=statement) for name in ("Model", "ModelNew"))
    assert compare(reference, production).verdict == "equivalent"


@pytest.mark.parametrize("guard", ["", "@functools.cache"])
def test_a_wrapper_is_applied_once_however_often_the_program_is_built(write, guard):
    write("shared.py", SHARED)
    patch = f"import functools\n{guard}\ndef patch():\n    old = F.silu\n    F.silu = lambda x: old(x) * 2"
    reference = write("ref.py", model("Model", "F.silu(x) * 2"))
    production = write("prod.py", model("ModelNew", "F.silu(x)", constructor="patch()", top=patch))
    assert structeq.run_files(reference, production).passed


@pytest.mark.parametrize(("imports", "verdict"), [("import patches", "equivalent"), ("", "different")])
def test_a_module_that_patches_does_so_for_each_side_that_imports_it(write, compare, imports, verdict):
    write("patches.py", "torch.nn.functional.silu = torch.sin")
    reference = model("Model", "F.silu(x)", top="import patches")
    assert compare(reference, model("ModelNew", "F.silu(x)", top=imports)).verdict == verdict


@pytest.mark.parametrize(("value", "verdict"), [("1", "equivalent"), ("2", "different")])
def test_a_sibling_that_reads_a_switch_as_it_loads_sees_productions(write, compare, value, verdict):
    write("layers.py", "import os\nSCALE = int(os.environ.get('STRUCTEQ_TEST', '1'))")
    switch = f"os.environ['STRUCTEQ_TEST'] = '{value}'\nimport layers"
    reference = model("Model", "x * layers.SCALE", top="import layers")
    assert compare(reference, model("ModelNew", "x * layers.SCALE", top=switch)).verdict == verdict


@pytest.mark.parametrize(("factor", "verdict"), [(2, "equivalent"), (3, "different")])
@pytest.mark.parametrize("imported_by_the_reference", ["top", "forward"])
def test_an_installed_library_is_isolated(
    write, compare, tmp_path, monkeypatch, imported_by_the_reference, factor, verdict
):
    names = [f"{kind}_{imported_by_the_reference}_{factor}" for kind in ("layers", "fused")]
    write(f"site-packages/{names[0]}/__init__.py", "class Norm:\n    def apply(x):\n        return x * 2")
    write(f"site-packages/{names[1]}.py", f"import {names[0]}\n{names[0]}.Norm.apply = lambda x: {factor} * x")
    monkeypatch.syspath_prepend(tmp_path / "site-packages")
    expression, top = f"{names[0]}.Norm.apply(x)", f"import {names[0]}, {names[1]}"
    reference = model("Model", expression, **{imported_by_the_reference: f"import {names[0]}"})
    for _ in range(2):  # the second time, both are imported already
        assert compare(reference, model("ModelNew", expression, top=top)).verdict == verdict


def test_an_overridden_kernel_runs_for_production_alone(compare):
    override = "library = torch.library.Library('aten', 'IMPL')\nlibrary.impl('tanh', lambda x: x.sin(), 'CPU')"
    assert compare(model("Model", "x.tanh()"), model("ModelNew", "x.tanh()", top=override)).verdict == "different"


def test_a_default_dtype_that_a_constructor_sets_holds_from_there_on_in_each_build(write):
    write("shared.py", SHARED)
    constructor = "self.early = torch.ones(1); torch.set_default_dtype(torch.float16); self.late = torch.ones(1)"
    sizes = "x * self.early.itemsize * self.late.itemsize"
    files = (
        write("ref.py", model("Model", "x * 8")),
        write("prod.py", model("ModelNew", sizes, constructor=constructor)),
    )
    assert structeq.compare_files(*files).verdict == "equivalent"


@pytest.mark.parametrize("device", ["'cpu'", None])
def test_a_kernel_for_a_shared_op_is_productions_alone(write, compare, device):
    definition = """
        @torch.library.custom_op("isolation::shared", mutates_args=())
        def op(x: torch.Tensor) -> torch.Tensor:
            return x * 2
        op.register_fake(torch.empty_like)
        op.register_kernel("xpu")(lambda x: x + x)
    """
    write("ops.py", definition)
    reference, top = model("Model", "op(x.detach())", top="from ops import op"), "from ops import op\n"
    assert compare(reference, model("ModelNew", "op(x.detach())", top=top)).verdict == "equivalent"
    top += f"op.register_kernel({device})(lambda x: x * 3)"
    assert compare(reference, model("ModelNew", "op(x.detach())", top=top)).verdict == "different"


def test_an_op_that_production_defines_again_keeps_its_meaning_for_the_reference(compare, tmp_path):
    definition = """
        @torch.library.custom_op("isolation::op", mutates_args=())
        def op(x: torch.Tensor) -> torch.Tensor:
            return x * FACTOR
        op.register_fake(torch.empty_like)
    """
    tops = [textwrap.dedent(definition).replace("FACTOR", factor) for factor in "23"]
    production = model("ModelNew", "op(x.detach())", top=tops[1] + REGISTRATION)
    assert compare(model("Model", "op(x.detach())", top=tops[0]), production).verdict != "equivalent"
    assert not structeq.run_files(tmp_path / "ref.py", tmp_path / "prod.py").passed


@pytest.mark.parametrize(
    ("statement", "words"),
    [
        ("import ref\nref.LARGE.add_(1)", "too large"),
        ("torch.overrides.BaseTorchFunctionMode().__enter__()", "never leaves"),
        ("torch.autograd.graph.saved_tensors_hooks(torch.neg, torch.abs).__enter__()", "never leaves"),
    ],
)
def test_a_change_that_cannot_be_undone_is_an_error(compare, statement, words):
    with pytest.raises(structeq.StructeqError, match=words):
        compare(model("Model", "x", top="LARGE = torch.zeros(1 << 20)"), model("ModelNew", "x", top=statement))


@pytest.mark.parametrize(("patch", "verdict"), [(torch.sin, "different"), (torch.tanh, "equivalent")])
def test_objects_are_isolated_too(patch, verdict):
    class Patching(torch.nn.Tanh):
        def __init__(self):
            super().__init__()
            torch.nn.Tanh.forward = lambda self, x: patch(x)

    def patching(x):
        torch.nn.functional.tanh = patch
        return torch.nn.functional.tanh(x)

    inputs = [torch.randn(3, requires_grad=True)]
    assert structeq.compare(torch.nn.Tanh(), Patching, inputs).verdict == verdict
    assert structeq.compare(lambda x: torch.nn.functional.tanh(x), patching, inputs).verdict == verdict
