"""What a report says about a fault: the line, the words, the drawing and the repro script."""

import subprocess
import sys
from xml.etree import ElementTree

import pytest
import torch
from click.testing import CliRunner

import structeq
from benchmarks.pairs import pairs_in
from benchmarks.verdicts import compare, line_of
from structeq.cli import main
from structeq.report import svg


def fault(name):
    case, _, edit = name.partition(":")
    return next(pair for pair in pairs_in(case) if pair.kind == "fault" and pair.edit["name"] == edit)


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("structural/mlp_manual_backward:mask_never_fires", "`lt` should be `le`"),
        ("structural/inplace_decode_step:overwrites_input", "overwrites x"),
        pytest.param("algebraic/bias_gelu_tanh:coefficient_digit_dropped", "be `0.044715`", marks=pytest.mark.fixes),
        ("algebraic/causal_conv1d_shifts:oldest_tap_skipped", "the loop covers"),
        ("fused/nested_gemm_epilogue:residual_gradient_missing", "a term is missing"),
        ("fused/softmax_extension:saves_scores_for_probabilities", "is used where"),
        ("fused/rmsnorm_op_pair:saves_output_for_input", "is passed where"),
        ("algebraic/qk_norm_rope:backward_rotates_forward", "the other sign"),
        ("sharded/dp_token_weighted:mean_of_per_rank_means", "is used where"),
        ("traps/operand_order:sub_reversed", "are swapped"),
        ("traps/dropout_draws:one_mask_for_both", "used twice"),
        ("traps/residual_workspace:write_to_a_copy", "writes to a copy"),
    ],
)
@pytest.mark.slow
def test_the_edited_line_is_blamed_and_the_fault_is_named(name, words):
    pair = fault(name)
    (cause, *_) = compare(pair)["divergences"]
    assert line_of(cause) in pair.edited_lines
    assert words in cause["problem"]


def test_a_reshape_in_place_of_a_transpose_is_named():
    def production(x, w):
        return (x @ w).reshape(5, 3).tanh()

    report = structeq.compare(lambda x, w: (x @ w).T.tanh(), production, [torch.randn(3, 4), torch.randn(4, 5)])
    assert "permuted" in report.to_dict()["divergences"][0]["problem"]


STACK = """
LAYERS, WIDTH = 3, 4
class Layer(torch.nn.Linear):
    def forward(self, x):
        h = x @ self.weight.T
        return x + (h + self.bias).tanh() * {scale}
class Model(torch.nn.Sequential):
    def __init__(self):
        super().__init__(*(Layer(WIDTH, WIDTH) for _ in range(LAYERS)))
def get_inputs():
    return [torch.randn(2, WIDTH)]
"""


@pytest.fixture
def stack(write):
    return write("ref.py", STACK.format(scale=0.5)), write("prod.py", STACK.format(scale=0.25))


def texts_in(path):
    tree = ElementTree.parse(path)
    assert not [element for element in tree.iter() if element.tag.endswith(("script", "image"))]
    tooltips = [value for element in tree.iter() for key, value in element.attrib.items() if key.endswith("title")]
    return ["".join(element.itertext()) for element in tree.iter() if element.tag.endswith("text")], tooltips


def test_a_fault_in_every_layer_is_one_cause(stack):
    (cause,) = structeq.compare_files(*stack).to_dict()["divergences"]
    assert (cause["production"]["line"], cause["repeats"], len(cause["outputs"])) == (6, 3, 7)
    assert cause["problem"] == "a constant is 0.25, and should be 0.5"


def test_a_fault_at_full_size_is_located_and_drawn_small(stack, tmp_path):
    sizes = {"LAYERS": 126, "WIDTH": 16384}
    report = structeq.compare_files(*stack, overrides=sizes)
    details = report.to_dict()
    assert (report.verdict, details["divergences"][0]["production"]["line"]) == ("unknown", 6)
    assert "--set LAYERS=2 --set WIDTH=" in details["hints"][0]
    texts, tooltips = texts_in(report.save_svg(tmp_path / "deep.svg"))
    assert len(texts) < 200
    assert {"forward", "backward", "where they part", "prod.py:6", "float32[2, 16384]"} <= set(texts)
    assert any("tanh() * 0.25" in tooltip for tooltip in tooltips)


def test_an_equivalent_pair_is_folded_into_counts(stack, tmp_path):
    texts, _ = texts_in(structeq.compare_files(stack[0], stack[0]).save_svg(tmp_path / "same.svg"))
    assert any(text.endswith("ops matched") for text in texts) and not any("ref.py:" in text for text in texts)


def test_names_stay_text(tmp_path):
    name = '<b>"a" & [red]\\N</b>'
    report = structeq.compare(lambda x: {name: x + 1}, lambda x: {name: x + 2}, [torch.randn(2)])
    texts, _ = texts_in(report.save_svg(tmp_path / "names.svg"))
    assert name in str(report) and any(name in text for text in texts)


def test_without_graphviz_the_source_of_the_drawing_is_written(stack, tmp_path, monkeypatch):
    monkeypatch.setattr(svg.shutil, "which", lambda name: None)
    monkeypatch.setattr(svg, "_PYGRAPHVIZ", "import a_module_that_is_missing")
    with pytest.warns(UserWarning, match="Graphviz"):
        written = structeq.compare_files(*stack).save_svg(tmp_path / "diff.svg")
    assert written.name == "diff.dot" and written.read_text().startswith("digraph")


@pytest.mark.parametrize(
    "name",
    [
        "algebraic/swiglu_fused_gate_up:silu_derivative",
        "fused/softmax_extension:masked_keys_get_gradient",
        "structural/conv_batchnorm_training:momentum_convention",
    ],
)
@pytest.mark.slow
def test_the_repro_script_fails_until_the_fault_is_fixed(name, tmp_path):
    pair = fault(name)
    reference, production = pair.write(tmp_path)
    script = structeq.compare_files(reference, production).save_repro(tmp_path / "repro.py")
    assert "import structeq" not in script.read_text()
    faulty = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert faulty.returncode == 1 and "in the reference" in faulty.stdout, faulty.stderr
    production.write_text((pair.case / "prod.py").read_text())
    assert subprocess.run([sys.executable, script]).returncode == 0


def test_the_repro_input_is_shrunk(stack, tmp_path):
    script = structeq.compare_files(*stack).save_repro(tmp_path / "repro.py").read_text()
    assert script.partition("CALLS = ")[2].count("torch.full(") >= 7


def test_objects_have_no_repro_script(tmp_path):
    with pytest.raises(structeq.StructeqError, match="two Python files"):
        structeq.compare(torch.sin, torch.cos, [torch.randn(2)]).save_repro(tmp_path / "repro.py")


def test_the_graph_command(stack, tmp_path):
    listing = CliRunner().invoke(main, ["graph", str(stack[0])]).stdout
    assert "= tanh(" in listing and "ref.py:6, backward" in listing and "return 0.weight.grad = " in listing
    for layers, expected in ((1, "tanh"), (40, "*")):
        CliRunner().invoke(
            main, ["graph", str(stack[0]), "--svg", str(tmp_path / "g.svg"), "--set", f"LAYERS={layers}"]
        )
        assert expected in texts_in(tmp_path / "g.svg")[0]
