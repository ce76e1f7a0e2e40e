"""`draft`: it is proved, it is readable, and it runs without the reference."""

import ast
import runpy
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner

import structeq
from benchmarks.pairs import CASES
from structeq.cli import main

TRANSFORMER = Path(__file__).parents[2] / "docs" / "examples" / "transformer.py"
INPUTS = "\ndef get_inputs():\n    return [torch.randn(3, 4, requires_grad=True)]\n"


@pytest.mark.slow
@pytest.mark.parametrize("reference", sorted(CASES.rglob("ref.py"))[::8], ids=lambda path: path.parent.name)
def test_a_reference_gets_a_proved_draft(reference):
    """`python -m benchmarks.drafts` tries them all."""
    if "transformers import" in reference.read_text():
        pytest.importorskip("transformers")
    assert "def backward(" in structeq.draft(reference)  # it raises unless the draft is proved


def test_a_draft_stands_alone_and_gives_autograds_gradients(tmp_path):
    source = structeq.draft(TRANSFORMER, tmp_path / "prod.py")
    assert structeq.compare_files(TRANSFORMER, tmp_path / "prod.py", untrusted=True).passed
    names = runpy.run_path(str(TRANSFORMER))
    reference, inputs = names["Model"](), names["get_inputs"]()
    production = runpy.run_path(str(tmp_path / "prod.py"))["ModelNew"]()
    production.load_state_dict(reference.state_dict())
    reference(*inputs).backward()
    gradients = production.backward(production(*inputs)[1], torch.tensor(1.0))
    torch.testing.assert_close(gradients, {name: weight.grad for name, weight in reference.named_parameters()})

    assert "d_scores = " in source and "d_weights = " in source
    assert "# backward of transformer.py:24: weights = scores.softmax(-1)" in source
    assert "tokens is int64[2, 5]" in source
    saved = next(node for node in ast.walk(ast.parse(source)) if ast.unparse(node).startswith("saved = "))
    assert {"weights", "gate"} <= (kept := {name.id for name in saved.value.elts}) and not {"scores", "logits"} & kept


@pytest.mark.parametrize(
    "program",
    [
        'def forward(x):\n    F = torch_ = x.exp()  # """ \\\n'
        '    device = saved = F * 2\n    return {"a\'\\n": saved, "b": (device.sum(), None)}',
        "TABLE = torch.tensor([[1.5], [-2.0], [0.1]])\ndef forward(größe):\n    return größe * TABLE",
        "def forward(x):\n    torch.rand(2)\n    return torch.nn.functional.dropout(x.T, 0.5) + torch.randn(3)",
        "def forward(x):\n    y = x.clone()\n    y[:, 1] *= x[:, 0]\n    return y.cumsum(0) * x.sum().item()",
        "class Model(torch.nn.Sequential):\n    def __init__(self):\n        super().__init__()\n"
        "        self.add_module('my layer', torch.nn.Linear(4, 4)); self.add_module('0', torch.nn.BatchNorm1d(4))",
        "class Model(torch.nn.Module):\n    def __init__(self):\n        super().__init__()\n"
        "        self.register_buffer('seen', torch.ones(4)); self.eval_ = torch.arange(4.0).cos()\n"
        "    def forward(self, x):\n        y = x * self.seen.clone() * self.eval_\n"
        "        self.seen.add_(x.detach().mean(0))\n        return y",
    ],
)
def test_awkward_references(program, write, tmp_path):
    reference = write('re"f.py', program + INPUTS)
    structeq.draft(reference, tmp_path / "prod.py")
    assert structeq.run_files(reference, tmp_path / "prod.py", within=16).passed


def test_nested_arguments(write):
    source = "def forward(batch, k):\n    return batch['x'][0] * k\n"
    source += "get_inputs = lambda: [{'x': [torch.ones(2, requires_grad=True)]}, 3]"
    assert '"batch.x.0": ' in structeq.draft(write("ref.py", source))


def test_nothing_is_overwritten_without_force(write):
    reference, output = write("ref.py", "forward = lambda x: x.sin()" + INPUTS), write("prod.py", "mine = 1")

    def status(*arguments):
        return CliRunner().invoke(main, ["draft", str(reference), "-o", *map(str, arguments)]).exit_code

    assert status(output) == 2 and "mine" in output.read_text()
    assert status(reference, "--force") == 2 and "get_inputs" in reference.read_text()
    assert status(output, "--force") == 0 and "x.cos()" in output.read_text()


@pytest.mark.parametrize(
    ("expression", "words"),
    [("x if x.sum() > 0 else -x", "branches on data"), ("x[x > 0]", "shape depends on data")],
)
def test_what_has_no_draft_is_refused_by_name(expression, words, write, tmp_path):
    with pytest.raises(structeq.StructeqError, match=words):
        structeq.draft(write("ref.py", f"forward = lambda x: {expression}" + INPUTS), tmp_path / "prod.py")
    assert not (tmp_path / "prod.py").exists()


def test_a_kernel_with_a_long_loop_gets_a_draft(write):
    pytest.importorskip("triton")
    source = """
    import triton, triton.language as tl

    @triton.jit
    def total(X, OUT):
        carried = 0.0
        for step in range(12):
            carried += tl.load(X + step)
        tl.store(OUT, carried)

    def forward(x):
        out = x.new_empty(())
        total[(1,)](x, out)
        return out

    get_inputs = lambda: [torch.randn(12)]
    """
    assert "def forward(" in structeq.draft(write("ref.py", source))


STACK = """
from torch import nn

LAYERS, ROWS, WIDTH = 3, 4, 6

class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 8), nn.Linear(8, WIDTH)

    def forward(self, x):
        hidden = self.up(x - x.mean(0)).tanh()
        return x + self.down(hidden)

class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(Block() for _ in range(LAYERS))

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return x[1:].square().mean() * ROWS**-0.5

def get_inputs():
    return [torch.randn(ROWS, WIDTH, requires_grad=True)]
"""


def test_a_draft_does_not_grow_with_depth_and_reads_its_sizes(write, tmp_path):
    reference = write("ref.py", STACK)
    source = structeq.draft(reference, tmp_path / "prod.py")
    assert source.count("def block_forward(") == source.count("def block_backward(") == 1
    assert "for index in reversed(range(3)):" in source and "rows = x.shape[0]" in source
    assert len(structeq.draft(reference, overrides={"LAYERS": 12}).splitlines()) == len(source.splitlines())
    assert structeq.compare_files(reference, tmp_path / "prod.py", overrides={"ROWS": 37}).passed
    assert structeq.run_files(reference, tmp_path / "prod.py", overrides={"ROWS": 7}, within=16).passed


def test_a_size_that_changes_more_than_numbers_stays_fixed(write):
    source = "ROWS = 3\nforward = lambda x: sum(row.sin() for row in x)\nget_inputs = lambda: [torch.randn(ROWS, 2)]"
    assert "assert x.shape == (3, 2)" in structeq.draft(write("ref.py", source))


def test_a_module_that_is_called_twice_or_shares_a_weight_is_drafted(write, tmp_path):
    source = STACK.replace("x = block(x)", "x = self.blocks[0](block(x).sin())")
    source = source.replace("range(LAYERS))", "range(LAYERS))\n        self.blocks[2].up = self.blocks[1].up")
    structeq.draft(reference := write("ref.py", source), tmp_path / "prod.py")
    assert structeq.run_files(reference, tmp_path / "prod.py", within=16).passed
