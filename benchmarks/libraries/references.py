"""Example inputs, and the references that need more than one line. It is copied beside each reference file."""

import torch
import torch.nn.functional as F

# Examples


def real(*shape, scale=1.0, dtype=torch.float32):
    return (scale * torch.randn(shape, device="cuda", dtype=dtype)).requires_grad_()


def between(low, high, *shape, dtype=torch.float32):
    return (low + (high - low) * torch.rand(shape, device="cuda", dtype=dtype)).requires_grad_()


def fixed(*shape):
    return torch.randn(shape, device="cuda")


def integers(count, *shape):
    return torch.randint(count, shape, device="cuda")


# Norms and rotations


def rms(x, eps=1e-6):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + eps)


def rotated(x, cos, sin):
    """`cos` and `sin` have half of the width."""
    first, second = x.chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


def sections(table, widths):
    """Of three tables for time, height and width, each gives its own columns."""
    parts = table[..., : sum(widths)].split(widths, -1)
    return torch.cat([part[axis] for axis, part in enumerate(parts)], -1)[:, None]


# Losses


def jensen_shannon(log_q, log_p):
    q, p = log_q.exp(), log_p.exp()
    log_mean = (0.5 * p + 0.5 * q).log()
    return (0.5 * p * (log_p - log_mean) + 0.5 * q * (log_q - log_mean)).sum() / len(log_q)


def kullback_leibler(log_q, p, eps=1e-10):
    return (p * (p.clamp(min=eps).log() - log_q)).sum() / len(log_q)


def centred_policy_loss(logits, tokens, advantages, head, log_q, eps=1e-6):
    """A policy gradient, less its mean under a sampler whose probabilities are known for the `head` tokens alone."""
    log_p = logits.log_softmax(-1)
    log_head = log_p.gather(-1, head)
    with torch.no_grad():
        entropy = -(log_p.exp() * log_p).sum(-1)
        tail = (1 - log_q.exp().sum(-1)).clamp(min=0) / (1 - log_head.exp().sum(-1)).clamp(min=eps)
        excess = log_q.exp() - tail[..., None] * log_head.exp()
    score = log_p.gather(-1, tokens[..., None])[..., 0] - (excess * log_head).sum(-1) + tail * entropy
    return -(advantages * score).mean()


def sparsemax(x):
    ranks = torch.arange(1, x.shape[-1] + 1, device=x.device)
    threshold = ((x.sort(-1, descending=True).values.cumsum(-1) - 1) / ranks).amax(-1, keepdim=True)
    return (x - threshold).relu()


# Attention


def distances(length):
    """From each key to each query."""
    positions = torch.arange(length, device="cuda")
    return positions[:, None] - positions


def neighbourhood_attention(q, k, v, reach):
    scores = q @ k.mT * q.shape[-1] ** -0.5
    return scores.masked_fill(distances(q.shape[-2]).abs() > reach, -torch.inf).softmax(-1) @ v


def multi_token_attention(scores, kernel, bias):
    is_future = distances(scores.shape[-1]) < 0
    weights = scores.masked_fill(is_future, -torch.inf).softmax(-1)
    return F.conv2d(F.pad(weights, (1, 1, 2, 0)), kernel, bias).masked_fill(is_future, 0)


def depth_attention(layers, query, weight):
    return ((rms(layers) * weight * query).sum(-1, keepdim=True).softmax(0) * layers).sum(0)


# Hyper-connections


def stream_weights(streams, phi, bias, alphas, rounds, eps=1e-6):
    """Into the layer, out of it, and between the streams, which Sinkhorn's iteration makes doubly stochastic."""
    count = streams.shape[-2]
    widths = [count, count, count * count]
    parts = zip((rms(streams.flatten(-2)) @ phi).split(widths, -1), alphas, bias.split(widths))
    pre, post, mixing = (part * alpha + shift for part, alpha, shift in parts)
    mixing = mixing.unflatten(-1, (count, count)).softmax(-1) + eps
    for axis in [-2] + [-1, -2] * (rounds - 1):
        mixing = mixing / (mixing.sum(axis, keepdim=True) + eps)
    return pre.sigmoid(), 2 * post.sigmoid(), mixing


def merged(streams, pre):
    return (streams * pre[..., None]).sum(-2)


def spread(streams, branch, post, mixing):
    return mixing @ streams + post[..., None] * branch[..., None, :]


def hyper_connection(streams, layer, pre, post, mixing):
    return spread(streams, layer(merged(streams, pre)), post, mixing)
