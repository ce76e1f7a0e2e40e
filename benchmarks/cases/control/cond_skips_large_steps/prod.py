import torch


def decay(weight, gradient):
    return 0.99 * weight


def descend(weight, gradient):
    return weight.add(gradient, alpha=-0.1)


def forward(weight, gradient):
    is_spike = gradient.dot(gradient) > 100
    return torch.cond(is_spike, decay, descend, (weight, gradient))
