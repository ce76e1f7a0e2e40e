import torch


def forward(u, v, action):
    ea, eb = torch.exp(u), torch.exp(v)
    a, b = 1 + ea, 1 + eb
    total = 2 + ea + eb
    log_action, log_rest = torch.log(action), torch.log1p(-action)
    norm = (total.lgamma() - a.lgamma() - b.lgamma()).sum(-1)
    return norm + (ea * log_action + eb * log_rest).sum(-1), (ea, eb, a, b, total, log_action, log_rest)


def backward(saved, g):
    ea, eb, a, b, total, log_action, log_rest = saved
    shared = torch.digamma(total)
    du = g[:, None] * ea * (log_action - torch.digamma(a) + shared)
    dv = g[:, None] * eb * (log_rest - torch.digamma(b) + shared)
    return du, dv, None
