"""Productions under `torch.compile`: each stage, faults of the compiler's, and what Dynamo is told."""

import copy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import structeq
from structeq.runtime import generated

triton = pytest.importorskip("triton")

import triton.language as tl  # noqa: E402
from torch._inductor.graph import GraphLowering  # noqa: E402


def rows(requires_grad=False):
    return [torch.randn(4, 6, requires_grad=requires_grad)]


def compared(function, inputs=None, **options):
    return structeq.compare(function, torch.compile(function), inputs or rows(), **options).to_dict()


def replacing(old, new):
    """A pass over a graph."""

    def change(graph):
        for node in graph.find_nodes(op="call_function", target=old):
            node.target = new

    return change


def sine(x):
    return x.sin() * 2


@pytest.mark.parametrize("stage", ["source", "dynamo", "aot", "graph", "triton"])
def test_a_module_is_proved_as_far_as_each_stage(stage):
    model = nn.Sequential(nn.Linear(6, 6), nn.SiLU())
    report = structeq.compare(model, torch.compile(model), rows(True), compiled_stage=stage).to_dict()
    assert report["verdict"] == "equivalent" and "0.weight.grad" in report["compared"]
    assert report["compiled"]["stage"] == stage and bool(report["checked"]["kernels"]) == (stage == "triton")
    assert any("torch.compile" in text and "changes no" in text for text in report["assumptions"]) == (
        stage != "triton"
    )


def test_a_stage_that_does_not_exist_is_an_error():
    with pytest.raises(structeq.StructeqError, match="no compiled stage 'ptx'"):
        compared(sine, compiled_stage="ptx")


def test_a_wrong_pass_is_named_with_its_stage_its_node_and_the_line_of_the_model():
    options = {"post_grad_custom_post_pass": replacing(torch.ops.aten.sin.default, torch.ops.aten.tanh.default)}
    report = structeq.compare(sine, torch.compile(sine, options=options), rows()).to_dict()
    place = report["divergences"][0]["production"]
    assert report["verdict"] == "different" and report["compiled"]["first_wrong_stage"] == "graph"
    assert place["source"] == "return x.sin() * 2" and "tanh" in place["node"] and "custom_post_pass" in place["node"]


@pytest.mark.parametrize(("new", "verdict"), [("sin", "equivalent"), ("cos", "different")])
def test_a_backend_of_the_users_is_run_and_may_try_its_graph(new, verdict):
    def backend(graph, examples):
        for node in graph.graph.nodes:
            node.target = new if node.target == "sin" else node.target
        graph.recompile()
        graph(*examples)
        return graph

    assert structeq.compare(sine, torch.compile(sine, backend=backend), rows()).verdict == verdict


def test_the_graph_for_calls_without_gradients_is_checked_too():
    def backend(graph, examples):
        return graph if torch.is_grad_enabled() else lambda x: (x.cos(),)

    report = structeq.compare(sine, torch.compile(sine, backend=backend), rows(True))
    assert report.verdict == "different" and "no gradients" in str(report)


def test_guards_choose_among_the_graphs_of_one_function():
    def scaled(x):
        return x * len(x)

    inner = torch.compile(scaled, backend="aot_eager", dynamic=False)
    report = structeq.compare(lambda x: (x * 4)[:2] * 2, lambda x: inner(inner(x)[:2]), rows()).to_dict()
    assert report["verdict"] == "equivalent" and report["compiled"]["graphs"] == 2


def test_both_sides_of_a_graph_break_on_data_are_compiled():
    def branching(x):
        return (x * 2).exp() if x.sum() > 0 else x.sin()

    assert compared(branching, compiled_stage="aot")["verdict"] == "equivalent"
    options = {"post_grad_custom_post_pass": replacing(torch.ops.aten.sin.default, torch.ops.aten.tanh.default)}
    wrong = torch.compile(branching, options=options)
    assert structeq.compare(branching, wrong, [torch.ones(4)], compiled_stage="graph").verdict == "different"


def test_falling_back_to_eager_is_no_proof():
    def breaking_in_a_loop(x):
        for _ in range(2):
            torch._dynamo.graph_break()
            x = x.sin()
        return x

    report = compared(breaking_in_a_loop)
    assert report["verdict"] == "unknown" and "fell back to eager" in report["obstacles"][0]["reason"]


def test_a_backend_that_raises_is_reported():
    report = structeq.compare(sine, torch.compile(sine, backend=lambda graph, examples: 1 / 0), rows())
    assert report.verdict == "unknown" and "ZeroDivisionError" in str(report)


def test_where_kernels_cannot_be_had_the_stage_before_is_checked(monkeypatch):
    monkeypatch.setattr(GraphLowering, "codegen", lambda lowering: 1 / 0)
    report = compared(sine)
    assert report["verdict"] == "equivalent" and report["compiled"]["stage"] == "graph"
    assert any("cannot be had here: ZeroDivisionError" in text for text in report["assumptions"])


def test_the_callers_globals_and_compiled_function_are_left_as_they_were():
    compiled, before, (x,) = torch.compile(sine, backend="aot_eager"), set(globals()), rows()
    assert structeq.compare(sine, compiled, [x]).passed and set(globals()) == before
    assert torch.equal(compiled(x), sine(x))


def test_a_guard_may_ask_for_a_view():
    assert compared(lambda x: getattr(x, "T") * 2, compiled_stage="dynamo")["verdict"] == "equivalent"  # noqa: B009


def test_dropout_under_checkpointing_draws_as_eager_does_and_says_so():
    report = compared(lambda x: checkpoint(lambda a: F.dropout(a.exp(), 0.2).sin(), x, use_reentrant=False), rows(True))
    assert (report["verdict"], report["compiled"]["stage"]) == ("equivalent", "triton")
    assert any("random numbers" in text for text in report["assumptions"])


def test_dynamo_is_told_of_the_pretended_gpu():
    def on_a_gpu(x):
        with torch.autocast("cuda", torch.bfloat16):
            y = x @ torch.ones(6, 2, device="cuda")
        return y * 2 if x.is_cuda and torch.cuda.is_available() else y

    def inputs():
        return [torch.randn(4, 6, device="cuda", requires_grad=True)]

    report = structeq.compare(on_a_gpu, torch.compile(on_a_gpu, fullgraph=True), inputs).to_dict()
    assert (report["verdict"], report["compiled"]["stage"]) == ("equivalent", "triton")


@triton.jit
def doubling(X, Y, n, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    tl.store(Y + at, 2 * tl.load(X + at, at < n), at < n)


def test_a_kernel_of_the_users_inside_a_compiled_region():
    @torch.compile(fullgraph=True)
    def production(x):
        y = torch.empty_like(x)
        doubling[(1,)](x, y, x.numel(), BLOCK=32)
        return y + 1

    assert structeq.compare(lambda x: 2 * x + 1, production, rows()).verdict == "equivalent"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("function", "shape"),
    [
        (lambda x: F.max_pool2d(x.relu(), 2), (2, 3, 6, 6)),
        (lambda x: F.layer_norm(x, x.shape[1:]), (4096, 5120)),
        (lambda x: x.log_softmax(-1), (4096, 32000)),
    ],
    ids=["pooling", "Welford", "online softmax"],
)
def test_inductors_kernels_forward_and_backward(function, shape):
    report = compared(function, lambda: [torch.randn(shape, requires_grad=True)])
    assert (report["verdict"], report["compiled"]["stage"]) == ("equivalent", "triton")


def test_offsets_that_no_data_gives_are_no_memory_fault():
    padded = [torch.randn(1, 1, 2, 2, requires_grad=True)]
    assert compared(lambda x: F.max_pool2d(x, 2, 2, 1), padded, level="structural")["verdict"] != "different"


# A dumped file.

REFERENCE = """
def forward(x, weight):
    return (x.softmax(-1) * weight).relu()

def get_inputs():
    return [torch.randn(20, 6), torch.randn(6)]
"""


@pytest.fixture(scope="module")
def dump():
    names = {"torch": torch}
    exec(REFERENCE, names)
    report = compared(names["forward"], names["get_inputs"]())
    assert report["verdict"] == "equivalent"
    files = [Path(file) for file in generated._callers]
    return next(text for text in map(Path.read_text, reversed(files)) if "def call(" in text)


@pytest.mark.parametrize(
    ("old", "new", "verdict"),
    [
        ("", "", "equivalent"),
        (" / tmp", " * tmp", "different"),
        ("xmask = xindex < xnumel", "xmask = xindex <= xnumel", "different"),  # the first configuration hides it
    ],
)
def test_a_dumped_file_is_a_production(dump, old, new, verdict, write, tmp_path):
    assert old in dump
    (path := tmp_path / "output_code.py").write_text(dump.replace(old, new))
    report = structeq.compare_files(write("ref.py", REFERENCE), path).to_dict()
    assert report["verdict"] == verdict
    if "/" in old:
        place = report["divergences"][0]["production"]
        assert place["file"].endswith("output_code.py") and new in place["source"]


def test_a_dump_whose_arguments_look_alike_asks_for_their_order(dump, write, tmp_path):
    (tmp_path / "output_code.py").write_text(dump)
    swapped = write("ref.py", REFERENCE.replace("torch.randn(6)", "torch.randn(20, 6)"))
    with pytest.raises(structeq.StructeqError, match="do not tell which"):
        structeq.compare_files(swapped, tmp_path / "output_code.py")
    wrapper = write("prod.py", "from output_code import call\nforward = lambda x, weight: call([x, weight])[0]")
    assert structeq.compare_files(write("ref.py", REFERENCE), wrapper).verdict == "equivalent"


@pytest.mark.slow
def test_a_repro_script_compiles_where_the_compiler_is_at_fault(write, tmp_path):
    reference = write("ref.py", "forward = lambda x: x.sin()\nget_inputs = lambda: [torch.randn(3)]")
    production = write("prod.py", "forward = torch.compile(lambda x: x.sin(), backend=lambda *_: lambda x: (x.cos(),))")
    script = structeq.compare_files(reference, production).save_repro(tmp_path / "repro.py")
    finished = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert finished.returncode == 1 and not finished.stderr.count("Traceback")


# Graphs of FX's.


def test_a_graph_without_stack_traces_names_its_node():
    wrong = torch.fx.symbolic_trace(lambda x: x.cos() * 2)
    place = structeq.compare(sine, wrong, rows()).to_dict()["divergences"][0]["production"]
    assert place["file"].startswith("<FX graph") and place["stack"][0]["function"] == "node cos"


def test_weights_that_a_pass_has_folded_keep_their_values_under_pin():
    model = nn.Sequential(nn.Linear(6, 2), nn.BatchNorm1d(2)).eval()
    model[1].running_var.fill_(4)
    folded = nn.Sequential(nn.utils.fuse_linear_bn_eval(*copy.deepcopy(model)))
    assert structeq.compare(model, folded, rows(), pin="*.*", forward_only=True).verdict != "different"
    folded[0].bias.data += 1
    assert structeq.compare(model, folded, rows(), pin="*.*", forward_only=True).verdict == "different"
