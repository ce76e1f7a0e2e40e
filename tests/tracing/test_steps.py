"""Programs as they are really written: library modules, GPU code, control by data, and long runs."""

import copy
import os
import re
import signal
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner
from torch import nn

import structeq
from structeq.cli import main
from structeq.gpu import autocast


class Attention(nn.MultiheadAttention):
    def forward(self, x):
        return super().forward(x, x, x, attn_mask=torch.ones(3, 3, dtype=torch.bool).triu(1))


MODULES = {
    "attention": (lambda: Attention(4, 2, dropout=0.1), (3, 2, 4)),
    "encoder": (lambda: nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 2), (2, 3, 4)),
    "lstm": (lambda: nn.LSTM(4, 5, 2, bidirectional=True), (3, 2, 4)),
    "gru": (lambda: nn.GRU(4, 5), (3, 2, 4)),
    "rnn": (lambda: nn.RNN(4, 5, nonlinearity="relu"), (3, 2, 4)),
    "cumulative_batch_norm": (lambda: nn.BatchNorm1d(4, momentum=None), (3, 4)),
    "rrelu": (nn.RReLU, (3, 4)),
    "spectral_norm": (lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(4, 3)), (2, 4)),
    "weight_norm": (lambda: nn.utils.parametrizations.weight_norm(nn.Linear(4, 3)), (2, 4)),
    "upsample": (lambda: nn.Upsample(scale_factor=2, mode="bilinear"), (1, 2, 3, 3)),
}
for rank in (1, 2, 3):
    for name, arguments in {
        "Conv": (4, 2, 2),
        "ConvTranspose": (4, 2, 2),
        "MaxPool": (2,),
        "AvgPool": (2,),
        "AdaptiveAvgPool": (3,),
        "BatchNorm": (4,),
        "InstanceNorm": (4, 1e-5, 0.1, True, True),
        "Dropout": (),
    }.items():
        make = getattr(nn, f"{name}{rank}d")
        MODULES[make.__name__] = (lambda make=make, arguments=arguments: make(*arguments), (2, 4, *[4] * rank))


@pytest.mark.parametrize("evaluating", [False, True])
@pytest.mark.parametrize("name", MODULES)
def test_a_library_module_equals_its_copy(name, evaluating):
    make, shape = MODULES[name]
    module = make()
    report = structeq.compare(module, copy.deepcopy(module), [torch.randn(shape, requires_grad=True)], eval=evaluating)
    assert report.level == "structural", str(report)


def listed_in_the_header(macro):
    header = (Path(torch.__file__).parent / "include/ATen/autocast_mode.h").read_text()
    body = re.search(rf"#define AT_FORALL_{macro}\(_\)((?:.*\\\n)*.*)", header)[1]
    return set(re.findall(r"_\((\w+)", body))


@pytest.mark.parametrize(
    ("macro", "ours"),
    [
        ("LOWER_PRECISION_FP", autocast.LOWER_PRECISION),
        ("FP32_SET_OPT_DTYPE", autocast.FLOAT32_RESULT),
        ("PROMOTE", autocast.WIDEST),
    ],
)
def test_the_autocast_policy_is_the_one_that_torch_compiles_in(macro, ours):
    assert listed_in_the_header(macro) <= ours
    assert not listed_in_the_header("FP32") & ours


def test_cuda_autocast_has_cudas_policy():
    def automatic(x, weight):
        with torch.autocast("cuda", dtype=torch.bfloat16):
            return (x.cuda() @ weight).softmax(-1)

    def explicit(x, weight):
        return (x.bfloat16() @ weight.bfloat16()).float().softmax(-1)

    inputs = [torch.randn(3, 4, requires_grad=True), torch.randn(4, 5, requires_grad=True)]
    assert structeq.compare(automatic, explicit, inputs).level == "structural"
    assert not torch.zeros(1).is_cuda


def test_too_many_paths_are_unknown():
    def branching(x):
        return sum(row if row.sum() > 0 else -row for row in x)

    report = structeq.compare(branching, branching, [torch.randn(7, 2)])
    assert report.verdict == "unknown" and "more than 32 paths" in str(report)


def test_an_op_with_no_rule_for_a_shape_from_data_is_unknown_with_its_line():
    report = structeq.compare(lambda x: x.relu().sum(), lambda x: x[x > 0].sort()[0].sum(), [torch.randn(5)])
    (obstacle,) = report.to_dict()["obstacles"]
    assert report.verdict == "unknown" and "x[x > 0]" in obstacle["where"] and obstacle["next_step"]


def test_a_hard_result_does_not_hide_the_proved_ones():
    report = structeq.compare(
        lambda x: (x * 2, torch.lgamma(x * x + 2)),
        lambda x: (x + x, torch.lgamma(x * x + 1) + (x * x + 1).log()),
        [torch.randn(3)],
    )
    assert report.verdict == "unknown" and "output.0" in report.to_dict()["proved"]


REFERENCE = "def forward(x):\n    return x * 2\ndef get_inputs():\n    return [torch.randn(2)]\n"


def test_a_timeout_ends_an_endless_loop(write):
    files = write("ref.py", REFERENCE), write("prod.py", "def forward(x):\n    while True:\n        pass\n")
    outcome = CliRunner().invoke(main, ["compare", *map(str, files), "--timeout", "1"])
    assert outcome.exit_code == 3 and "timeout ran out while tracing production" in outcome.stdout


def test_a_timeout_stops_at_an_op_before_any_alarm_rings(monkeypatch):
    """An alarm raises anywhere, and could break torch's stack of modes for the rest of the process."""
    monkeypatch.setattr("structeq.runtime.progress.GRACE_SECONDS", 600)

    def endless(x):
        while True:
            x = x + 1

    report = structeq.compare(torch.tanh, endless, [torch.ones(2)], timeout=0.5)
    assert report.verdict == "unknown" and "timeout ran out" in str(report)
    assert torch._C._len_torch_dispatch_stack() == 0


@pytest.mark.skipif(os.name != "posix", reason="sends itself a signal")
def test_ctrl_c_ends_with_a_report(write, request):
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores the signal
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, handler))
    source = f"import os\ndef forward(x):\n    os.kill(os.getpid(), {int(signal.SIGINT)})\n    return x\n"
    outcome = CliRunner().invoke(main, ["compare", str(write("ref.py", REFERENCE)), str(write("prod.py", source))])
    assert outcome.exit_code == 3 and "interrupted while tracing production" in outcome.stdout
