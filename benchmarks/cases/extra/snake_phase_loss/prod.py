import torch


def forward_backward(x, log_alpha, target):
    phase = x * torch.exp(log_alpha)
    bump = torch.sin(phase).square() * torch.exp(-log_alpha)
    r = x + bump - target
    loss = 1 + (torch.cosh(r).log() - torch.cos(r)).mean()
    dy = (torch.sin(r) + torch.tanh(r)) / x.numel()
    wave = torch.sin(2 * phase)
    return loss, {"x": dy * (1 + wave), "log_alpha": (dy * (wave * x - bump)).sum(0)}
