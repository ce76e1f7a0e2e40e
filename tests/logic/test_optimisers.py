"""The fused steps of `torch.optim`: their rule against the kernel, and proofs against the unfused steps."""

import pytest
import torch

from structeq.normalise import Constants, normalise
from tests.logic.long_axes import LONG, is_proved
from tests.oracles import run_normal_form, traced


def stepping(optimiser, step=3.0, **options):
    def program(weight, grad, mean, square, peak):
        weight, mean, square, peak = weight.clone(), mean.clone(), square * square, peak * peak
        instance = optimiser([weight], **{"lr": 0.02, "weight_decay": 0.1, **options})
        instance.param_groups[0]["eps"] = 1e-3
        weight.grad = grad
        state = {"exp_avg": mean, "exp_avg_sq": square, "max_exp_avg_sq": peak}
        state |= {"momentum_buffer": mean, "sum": square}
        instance.state[weight] = {"step": torch.tensor(step), **state}
        instance.step()
        return weight.clone(), mean, square, peak

    return program


def examples(dtype=torch.float32):
    return [torch.randn(3, LONG, dtype=dtype) for _ in range(5)]


OPTIONS = [{}, {"amsgrad": True}, {"maximize": True, "step": 0.0}, {"weight_decay": 0, "betas": (0.3, 0.95)}]
SGD = [{}, {"momentum": 0.9, "dampening": 0.25, "maximize": True}, {"momentum": 0.9, "nesterov": True}]
STEPS = [
    *((optimiser, options) for optimiser in (torch.optim.Adam, torch.optim.AdamW) for options in OPTIONS),
    *((torch.optim.SGD, options) for options in SGD),
    (torch.optim.Adagrad, {"lr_decay": 0.125, "maximize": True}),
]
WITH_A_TENSOR = [(optimiser, {"lr": torch.tensor(0.25)}) for optimiser in dict(STEPS)]


@pytest.mark.parametrize(("optimiser", "options"), STEPS + WITH_A_TENSOR, ids=str)
def test_the_rule_is_what_the_kernel_computes(optimiser, options):
    program, inputs = stepping(optimiser, fused=True, **options), examples(torch.float64)
    trace = traced(program, inputs)
    normal = normalise(trace.graph, Constants())
    assert not any(node.op == "call" and node.dtype.is_floating_point for node in normal.nodes)
    results = run_normal_form(normal, [f"output.{k}" for k in range(4)], dict(zip(trace.inputs, inputs)))
    torch.testing.assert_close(list(results.values()), [tensor.flatten() for tensor in program(*inputs)])


@pytest.mark.parametrize(("optimiser", "options"), STEPS, ids=str)
def test_a_fused_step_is_the_unfused_one(optimiser, options):
    assert is_proved(stepping(optimiser, **options), stepping(optimiser, fused=True, **options), examples())


@pytest.mark.parametrize(
    ("optimiser", "options"),
    [(torch.optim.Adam, {}), (torch.optim.AdamW, {"step": 4.0}), (torch.optim.AdamW, {"amsgrad": True})],
)
def test_another_step_is_not_proved(optimiser, options):
    assert not is_proved(stepping(torch.optim.AdamW), stepping(optimiser, fused=True, **options), examples())
