"""A fix is printed only if it is proved, and its diff applies to the file as it was saved."""

import subprocess
import textwrap

import pytest

import structeq

pytestmark = pytest.mark.fixes

REFERENCE = """
def forward(x, w):
    return (x * w).sum(0) / len(x)

get_inputs = lambda: [torch.randn(5, 3, requires_grad=True), torch.randn(3, requires_grad=True)]
"""
EXPLICIT = """
def forward(x, w):
    count = x.shape[0]
    total = x.new_zeros(3)
    for row in range(count):
        total += x[row] * w
    return total / count, (x, w, count)

def backward(saved, d_out):
    x, w, count = saved
    share = d_out / count
    return (share * w).expand_as(x), share * x.sum(0)
"""
KERNEL = """
import triton, triton.language as tl

@triton.jit
def scale(X, W, OUT, width, BLOCK: tl.constexpr):
    row, columns = tl.program_id(0), tl.arange(0, BLOCK)
    inside = columns < width
    x = tl.load(X + row * width + columns, mask=inside)
    tl.store(OUT + row * width + columns, x * tl.load(W + columns, mask=inside), mask=inside)

def forward(x, w):
    out = torch.empty_like(x)
    scale[(len(x),)](x, w, out, x.shape[1], BLOCK=4)
    return out.mean(0)
"""
SHARDED = """
import torch.distributed as dist
from torch.distributed.tensor import Replicate, Shard

MESH = {"dp": 2}
PLACEMENTS = {"x": [Shard(0)], "w": [Replicate()], "output": [Replicate()]}

def forward(x, w):
    total = (x * w).sum(0)
    dist.all_reduce(total)
    return total / 5
"""


def fixed(write, source, old, new, **options):
    """The report, after its diff is seen to lead to a proof."""
    reference, production = write("ref.py", REFERENCE), write("prod.py", source.replace(old, new))
    saved = production.read_bytes()
    details = structeq.compare_files(reference, production, **options).to_dict()
    assert details["verdict"] == "different" and production.read_bytes() == saved
    assert details["divergences"][0]["production"]["line"] == details["fix"]["line"]
    subprocess.run(["patch", "--binary", production], input=details["fix"]["diff"].encode(), check=True)
    assert structeq.compare_files(reference, production, **options).passed
    return details


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("range(count)", "range(count - 1)"),  # it makes no node
        ("x.shape[0]", "x.shape[1]"),
        ("total +=", "total ="),
        ("x.new_zeros", "x.new_empty"),
        ("share * w", "d_out * w"),
        ("d_out / count", "d_out"),
    ],
)
def test_a_slip_is_fixed_on_its_line(old, new, write):
    details = fixed(write, EXPLICIT, old, new)
    assert new in details["divergences"][0]["production"]["source"]


@pytest.mark.parametrize(
    ("old", "new"), [("columns < width", "columns <= width"), ("(len(x),)", "(len(x) - 1,)"), ("X + row", "X - row")]
)
def test_fixes_reach_into_kernels_and_launches(old, new, write):
    pytest.importorskip("triton")
    details = fixed(write, KERNEL, old, new, forward_only=True)
    assert new in details["divergences"][0]["production"]["source"]


def test_a_missing_collective_is_put_in(write):
    details = fixed(write, SHARDED, "    dist.all_reduce(total)\n", "", forward_only=True)
    assert "+    dist.all_reduce(total)\n" in details["fix"]["diff"]


def test_a_diff_applies_to_a_file_from_windows(write):
    reference, production = write("ref.py", REFERENCE), write("prod.py", "")
    production.write_bytes("# größe\r\ndef forward(x, w):\r\n    return (x / w).mean(0)".encode("utf-8-sig"))
    diff = structeq.compare_files(reference, production).to_dict()["fix"]["diff"]
    subprocess.run(["patch", "--binary", production], input=diff.encode(), check=True)
    assert production.read_bytes().endswith(b"w):\r\n    return (x * w).mean(0)")


def test_an_edit_that_mends_one_fault_of_two_is_no_fix(write, monkeypatch):
    monkeypatch.setattr("structeq.pipeline.fixing._WORK", 5000)
    source = "def forward(x, w):\n    y = (x / w).mean(0)\n    return y.clamp(max=1e4).clamp(min=-1e4)"
    details = structeq.compare_files(write("ref.py", REFERENCE), write("prod.py", source)).to_dict()
    assert details["verdict"] == "different" and details["fix"] is None


def test_lines_that_compute_no_tensor_are_never_edited(write, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("structeq.pipeline.fixing._WORK", 8000)
    source = """
    def forward(x, w):
        log, precious = "log", "precious"
        open(log, "w").close()
        return (x * w).mean(0).erf().erf().erf()
    """
    (tmp_path / "precious").write_text("kept")
    details = structeq.compare_files(write("ref.py", REFERENCE), write("prod.py", textwrap.dedent(source))).to_dict()
    assert details["fix"] is None and (tmp_path / "precious").read_text() == "kept"


def test_it_can_be_turned_off(write):
    pair = write("ref.py", REFERENCE), write("prod.py", EXPLICIT.replace("share * w", "d_out * w"))
    assert structeq.compare_files(*pair, fix=False).to_dict()["fix"] is None


def test_a_quotient_at_module_level_does_not_stop_the_search(write):
    pytest.importorskip("triton")
    source = KERNEL.replace("@triton.jit", "WIDTH = 6 // 2\n\n@triton.jit").replace("x.shape[1]", "WIDTH")
    details = fixed(write, source, "out.mean(0)", "out.sum(0)", forward_only=True)
    assert "+    return out.mean(0)" in details["fix"]["diff"]


def test_the_verdict_and_its_line_stand_if_the_search_breaks(write, monkeypatch):
    monkeypatch.setattr("structeq.pipeline.fixing.likeliest_edits", lambda *arguments: 1 / 0)
    pair = write("ref.py", REFERENCE), write("prod.py", EXPLICIT.replace("share * w", "d_out * w"))
    details = structeq.compare_files(*pair).to_dict()
    assert details["verdict"] == "different" and "d_out * w" in details["divergences"][0]["production"]["source"]
    assert "ZeroDivisionError" in details["hints"][-1]
