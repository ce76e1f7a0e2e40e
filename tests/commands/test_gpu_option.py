"""Choosing the pretended GPU."""

import pytest
from click.testing import CliRunner

import structeq
from structeq.cli import main

REFERENCE = "def forward(x):\n    return x * 2\ndef get_inputs():\n    return [torch.randn(4)]"


@pytest.mark.parametrize(("flags", "status"), [([], 0), (["--gpu", "a100"], 1), (["--gpu", "B200"], 0)])
def test_device_queries_answer_as_the_chosen_model(write, flags, status):
    production = "def forward(x):\n    return x * (2 if torch.cuda.get_device_capability() >= (9, 0) else 3)"
    files = [str(write("ref.py", REFERENCE)), str(write("prod.py", production))]
    assert CliRunner().invoke(main, ["compare", *files, *flags]).exit_code == status


@pytest.mark.parametrize("gpu", [None, "RTX 4090"])
def test_naming_a_model_turns_the_pretence_on(write, gpu):
    report = structeq.compare_files(write("ref.py", REFERENCE), write("prod.py", REFERENCE), gpu=gpu)
    assert ("every tensor is on one CUDA device" in report.to_dict()["assumptions"]) == bool(gpu)


def test_an_unknown_model_is_an_error_that_lists_the_known_ones():
    with pytest.raises(structeq.StructeqError, match=r"no GPU named 'V9'\s+fix: use one of A100, .*H100"):
        structeq.compare(abs, abs, [1.0], gpu="V9")
