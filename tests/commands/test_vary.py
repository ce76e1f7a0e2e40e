"""`--vary`: the sizes that are chosen, and the proofs for a whole range."""

import pytest
from click.testing import CliRunner

import structeq
from benchmarks import whole_ranges
from structeq.cli import main
from structeq.commands.vary.ranges import Range

INPUTS = "def get_inputs():\n    return [torch.randn(ROWS, 4, requires_grad=True)]\n"


@pytest.fixture
def pair(write):
    def files(production, reference="x * 2", header="ROWS = 8\n"):
        return (
            str(write("ref.py", f"{header}def forward(x):\n    return {reference}\n{INPUTS}")),
            str(write("prod.py", f"def forward(x):\n    return {production}\n")),
        )

    return files


def test_a_difference_is_shown_at_the_smallest_size_with_its_flag(pair):
    files = pair("x + x if len(x) < 777 else x")
    assert "--vary ROWS=" in str(structeq.compare_files(*files))
    outcome = CliRunner().invoke(main, ["compare", *files, "--vary", "ROWS=1..5000"])
    assert outcome.exit_code == 1 and "--set ROWS=777" in outcome.output


def test_a_whole_range_is_proved_from_the_files_own_ranges(pair):
    report = structeq.compare_files(*pair("x + x", header='ROWS = 8\nVARY = {"ROWS": (1, 1 << 20)}\n'))
    assert report.passed and report.to_dict()["varied"]["whole_ranges"] == ["ROWS"]
    assert "proved for every ROWS in 1..1048576" in str(report)


def test_a_step_is_kept_and_sizes_that_the_reference_rejects_are_left_out(pair):
    files = pair("(x + x).view(-1, 16)", "x.view(-1, 16) * 2")
    report = structeq.compare_files(*files, vary={"ROWS": (1, 40, 2)})
    varied = report.to_dict()["varied"]
    assert report.passed and "at these sizes only" in str(report)
    assert {sizes["ROWS"] % 4 for sizes in varied["equivalent"]} == {0}
    assert {sizes["ROWS"] % 4 for sizes in varied["skipped"]} == {2}


@pytest.mark.parametrize(
    ("flag", "cause"), [("ROWS=9..1", "empty"), ("ROWS=1", "LOW..HIGH"), ("ROWS=a..b", "LOW..HIGH"), ("M=1..4", "M")]
)
def test_a_bad_range_is_an_error(pair, flag, cause):
    outcome = CliRunner().invoke(main, ["compare", *pair("x + x"), "--vary", flag])
    assert outcome.exit_code == 2 and cause in outcome.output


def test_a_generated_rewrite_is_proved_and_its_fault_is_not():
    assert whole_ranges.judge(7, timeout=30) == {"rewrite": "proved", "fault": "not proved"}


@pytest.mark.parametrize("fault", whole_ranges.FAULTS)
def test_a_fault_at_one_size_is_not_proved_over_the_range(fault, write):
    reference, production = (
        write(name, whole_ranges.TEMPLATE.format(body="", ending=ending))
        for name, ending in (("ref.py", "x"), ("prod.py", fault.format(size=777)))
    )
    assert [whole_ranges.agree(reference, production, rows) for rows in (776, 777, 778)] == [True, False, True]
    assert not whole_ranges.is_proved(reference, production, Range(1, 1000), timeout=10)


def test_a_constant_that_the_program_reads_gets_no_proof_for_the_range(write):
    reference = write("ref.py", f"ROWS = 8\ndef forward(x):\n    return x / ROWS\n{INPUTS}")
    production = write("prod.py", "def forward(x):\n    return x / 100\n")
    assert structeq.compare_files(reference, production, overrides={"ROWS": 100}).passed
    assert not whole_ranges.is_proved(reference, production, Range(1, 100), timeout=10)


@pytest.mark.parametrize(("count", "holds"), [("100", True), ("len(x)", False), ("x.shape[0]", False)])
def test_a_length_that_is_passed_as_a_number_gets_no_proof_for_the_range(write, count, holds):
    inputs = f"def get_inputs():\n    x = torch.randn(ROWS, 4)\n    return [x, {count}]\n"
    reference = write("ref.py", f"ROWS = 8\ndef forward(x, n):\n    return x / n\n{inputs}")
    production = write("prod.py", "def forward(x, n):\n    return x / 100\n")
    assert whole_ranges.is_proved(reference, production, Range(1, 100), timeout=10) == holds


KERNEL = """
import triton
import triton.language as tl

@triton.jit
def normalise(X, Y, count):
    row, columns = tl.program_id(0), tl.arange(0, 4)
    x = tl.load(X + row * 4 + columns)
    {slip}
    tl.store(Y + row * 4 + columns, x * tl.rsqrt(tl.sum(x * x) / 4 + 1))

def forward(x):
    y = torch.empty_like(x)
    normalise[({grid},)](x, y, x.shape[0])
    return y
"""


@pytest.mark.parametrize(
    ("slip", "grid", "holds"),
    [
        ("", "x.shape[0]", True),
        ("x = tl.where(count == 777, 0.0, x)", "x.shape[0]", False),
        ("x = tl.where(row == 777, 0.0, x)", "x.shape[0]", False),
        ("x += 0 * tl.load(X + (row + 1) * 4 + columns, row < 999, 0.0)", "x.shape[0]", False),
        ("", "x.shape[0] // 2 * 2", False),
        ("", "1000", False),
    ],
)
def test_a_kernel_is_proved_for_every_number_of_rows(write, slip, grid, holds):
    pytest.importorskip("triton")
    body = "x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1)"
    reference = write(
        "ref.py", f"ROWS = 8\ndef forward(x):\n    return {body}\n" + INPUTS.replace(", requires_grad=True", "")
    )
    production = write("prod.py", KERNEL.format(slip=slip, grid=grid))
    assert whole_ranges.is_proved(reference, production, Range(1, 1000), timeout=30) == holds
