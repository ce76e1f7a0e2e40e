"""Tensors that keep their example's value."""

import json
import subprocess
import sys

import pytest
import torch
from click.testing import CliRunner

import structeq
from structeq.cli import main

SEGMENTS = """
PINNED = ["offsets"]
def forward(x, offsets):
    return torch.stack([x[int(a) : b.item()].sum() for a, b in zip(offsets[:-1], offsets[1:])])
def get_inputs():
    return [torch.randn(9), torch.tensor([0, 2, 5, 2], dtype=torch.int32).cumsum(0, dtype=torch.int32)]
"""
KERNEL = """
import triton
import triton.language as tl
@triton.jit
def sums(x, offsets, out, BLOCK: tl.constexpr):
    segment = tl.program_id(0)
    start, end = tl.load(offsets + segment), tl.load(offsets + segment + 1)
    total = tl.zeros([BLOCK], tl.float32)
    for first in range(start, end, BLOCK):
        places = first + tl.arange(0, BLOCK)
        total += tl.load(x + places, mask=places < END, other=0.0)
    tl.store(out + segment, tl.sum(total))
def forward(x, offsets):
    out = x.new_empty(len(offsets.tolist()) - 1)
    sums[(len(out),)](x, offsets, out, 2)
    return out
"""
SCALED = """
def forward(x, scale):
    return x * scale
def get_inputs():
    return [torch.randn(3), torch.tensor([2.0, 3.0, 5.0])]
"""


def assumptions(report):
    return report.to_dict()["assumptions"]


@pytest.mark.parametrize(("end", "verdict"), [("end", "equivalent"), ("end - 1", "different")])
def test_pinned_offsets_are_constants_in_python_and_in_kernels(write, end, verdict):
    pytest.importorskip("triton")
    report = structeq.compare_files(write("ref.py", SEGMENTS), write("prod.py", KERNEL.replace("END", end)))
    assert report.verdict == verdict
    assert "offsets is pinned: it keeps its example's value, [0, 2, 7, 9]" in assumptions(report)


def test_a_pinned_draw_has_the_value_that_a_real_run_gives_it():
    def get_inputs():
        torch.manual_seed(3)
        return [torch.randn(40), torch.randint(40, (5,))]

    indices = get_inputs()[1].tolist()
    pair = (lambda x, i: x[i]), (lambda x, i: torch.stack([x[index] for index in indices]))
    assert structeq.compare(*pair, get_inputs, pin="i").verdict == "equivalent"
    assert structeq.compare(*pair, get_inputs).verdict == "different"


def test_a_draw_behind_a_huge_one_is_said_to_be_another_sample():
    def forward(x, i):
        return x[i.tolist()[0]]

    report = structeq.compare(forward, forward, lambda: [torch.randn(2**32), torch.randint(9, (1,))], pin=["i"])
    assert report.verdict == "equivalent"
    assert any("one value that is drawn as its example is" in entry for entry in assumptions(report))


class Normed(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = torch.nn.LayerNorm(4)

    def forward(self, x):
        return self.norm(x)


def test_production_may_do_without_pinned_state_but_not_without_its_gradients():
    def bare(x):
        return torch.nn.functional.layer_norm(x, (4,))

    inputs = [torch.randn(3, 4, requires_grad=True)]
    assert structeq.compare(Normed, bare, inputs, pin=["norm.*"], forward_only=True).verdict == "equivalent"
    assert structeq.compare(Normed, bare, inputs, pin=["norm.*"]).verdict == "different"
    assert structeq.compare(Normed, Normed, inputs, pin=["norm"]).verdict == "equivalent"
    with pytest.raises(structeq.StructeqError, match=r"pairs with the reference's norm\.bias"):
        structeq.compare(Normed, bare, inputs, pin=["norm.weight"], forward_only=True)


@pytest.mark.parametrize(("step", "verdict"), [(1, "equivalent"), (2, "different"), (0, "different")])
def test_the_final_value_of_a_pinned_tensor_is_compared(step, verdict):
    def reference(x, count):
        return x * int(count.add_(1))

    def production(x, count):
        if step:
            count.add_(step)
        return x * 4

    assert structeq.compare(reference, production, [torch.randn(2), torch.tensor(3)], pin=["count"]).verdict == verdict


@pytest.mark.slow
def test_a_counterexample_and_its_script_keep_the_pinned_value(write, tmp_path):
    source = "def forward(x, scale):\n    return x * torch.tensor([2.0, 3.0, {}])"
    files = write("ref.py", SCALED), write("prod.py", source.format(4.0))
    script = structeq.compare_files(*files, pin=["scale"]).save_repro(tmp_path / "repro.py")
    assert "[2.0, 3.0, 5.0]" in script.read_text()
    write("prod.py", source.format(5.0))
    assert subprocess.run([sys.executable, script], capture_output=True).returncode == 0


def test_the_flag_repeats_and_only_the_reference_can_pin(write):
    source = 'PINNED = ["scale"]\ndef forward(x, scale):\n    return x * torch.tensor([2.0, 3.0, 5.0])'
    files = [str(write("ref.py", SCALED)), str(write("prod.py", source))]
    result = CliRunner().invoke(main, ["compare", *files, "--json", "--pin", "sc*", "--pin", "scale"])
    assert json.loads(result.stdout)["assumptions"] == ["scale is pinned: it keeps its example's value"]
    assert structeq.compare_files(*files).verdict == "different"
    with pytest.raises(structeq.StructeqError, match="production declares PINNED"):
        structeq.compare_files(*files, untrusted=True)


@pytest.mark.parametrize(
    ("reference", "pin", "message"),
    [
        (SCALED, ["scales"], "--pin names scales, which is no tensor"),
        (SCALED + "PINNED = ['y']", [], "PINNED names y, which is no tensor"),
        (SCALED + "PINNED = 'scale'", [], "PINNED is 'scale'"),
        (SCALED, [1], r"pin is \[1\]"),
        (SCALED.replace("randn", "empty"), ["x"], "its example is uninitialised"),
    ],
)
def test_a_bad_pin_is_an_error(write, reference, pin, message):
    with pytest.raises(structeq.StructeqError, match=message):
        structeq.compare_files(write("ref.py", reference), write("prod.py", SCALED), pin=pin)


def test_a_reference_with_pins_can_be_drafted(write):
    assert "def backward" in structeq.draft(write("ref.py", SEGMENTS.replace("randn(9", "randn(9, requires_grad=True")))
