import torch


def forward(x, mix, w):
    previous = x.roll(1, dims=1)
    previous[:, 0] = 0
    delta = x - previous
    mixed = torch.addcmul(previous, delta, mix)
    active = (mixed @ w.t()).clamp_min(0)
    return active * active, (delta, mixed, active, mix, w)


def backward(saved, dy):
    delta, mixed, active, mix, w = saved
    dh = 2 * active * dy
    dmixed = dh @ w
    dx = dmixed * mix
    carried = dmixed - dx
    dx[:, :-1] += carried[:, 1:]
    return dx, (dmixed * delta).sum((0, 1)), dh.flatten(0, 1).t() @ mixed.flatten(0, 1)
