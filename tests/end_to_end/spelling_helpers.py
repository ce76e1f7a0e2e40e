"""The names that the fixed spellings use, beside those of the fuzzer."""

import torch


def written(base, key, value, add=False):
    copy = base.clone()
    if add:
        copy[key].add_(value)
    else:
        copy[key] = value
    return copy


def doubled_through_view(x):
    copy = x.clone()
    view = copy.t()[1:3]
    copy.add_(1)
    view.mul_(2)
    return copy


def hooked(x, factor):
    x.register_hook(lambda gradient: gradient * factor)
    return x.clone()


class Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx, value, gate, slip):
        ctx.slip = slip
        ctx.save_for_backward(value, gate if slip == "saves the input" else gate.tanh())
        return value * gate.tanh()

    @staticmethod
    def backward(ctx, gradient):
        value, opening = ctx.saved_tensors
        d_gate = gradient * value * (1 - opening * opening)
        return gradient * opening, None if ctx.slip == "drops a gradient" else d_gate, None


@torch.library.custom_op("fuzzer::fused_square", mutates_args=())
def fused_square(x: torch.Tensor, scale: float) -> torch.Tensor:
    return torch.from_numpy(x.numpy() ** 2 * scale)
