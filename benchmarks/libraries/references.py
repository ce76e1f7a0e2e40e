"""Example inputs, and the references that need more than one line. It is copied beside each reference file."""

import torch
import torch.nn.functional as F

# Examples


def real(*shape, scale=1.0):
    return (scale * torch.randn(shape, device="cuda")).requires_grad_()


def between(low, high, *shape):
    return (low + (high - low) * torch.rand(shape, device="cuda")).requires_grad_()


def halved(example):
    return example.detach().bfloat16().requires_grad_()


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


# Sequence mixers, on tensors of [batch, time, head, width]


def heads_first(naive, *inputs, **options):
    """Calls a function that has the head before the time, and returns its first output."""
    output = naive(*(x.transpose(1, 2) for x in inputs), **options)
    return (output[0] if isinstance(output, tuple) else output).transpose(1, 2)


def unit(x, eps=1e-6):
    return x * torch.rsqrt(x.pow(2).sum(-1, keepdim=True) + eps)


def causal_attention(scores, v):
    """`scores` is of [batch, head, query, key]."""
    weights = scores.masked_fill(distances(v.shape[1]) < 0, -torch.inf).softmax(-1)
    return (weights @ v.transpose(1, 2)).transpose(1, 2)


def decayed_attention(q, k, v, log_decays):
    """Linear attention, in which each head forgets at its own fixed rate."""
    steps = distances(q.shape[1])
    decay = (steps.clamp(min=0) * log_decays[:, None, None]).exp() * (steps >= 0)
    return torch.einsum("bihk,bjhk,hij,bjhv->bihv", q * q.shape[-1] ** -0.5, k, decay, v)


def kalman_gains(log_decays, process_noise, observation_noise):
    """For keys of unit length, and a covariance that is a multiple of the identity."""
    variance, gains = 1.0, []
    for decay, added, noise in zip(*(x.unbind(1) for x in ((2 * log_decays).exp(), process_noise, observation_noise))):
        prior = decay.mean(-1) * variance + added
        gains.append(prior / (noise + prior))
        variance = noise * gains[-1]
    return torch.stack(gains, 1)


def wall_scores(q, k, g):
    totals = g.cumsum(1)
    return torch.einsum("bihk,bjhk->bhij", q * totals.exp(), k * (-totals).exp()) * q.shape[-1] ** -0.5


def path_scores(q, k, w, beta):
    """Each later step reflects a key once."""
    length, keys, rows = q.shape[1], k[:, :0], []
    for t in range(length):
        normal = w[:, t, None]
        keys = keys - beta[:, t, None, :, None] * (keys * normal).sum(-1, keepdim=True) * normal
        keys = torch.cat([keys, k[:, t, None]], 1)
        rows.append(F.pad(torch.einsum("bhk,bjhk->bhj", q[:, t], keys), (0, length - 1 - t)))
    return torch.stack(rows, 2) * q.shape[-1] ** -0.5


# Layers, on tensors of [batch, time, width]


def layer_norm(x, norm):
    return F.layer_norm(x, x.shape[-1:], norm.weight, norm.bias, norm.eps)


def rms_norm(x, norm):
    return rms(x, norm.eps) * norm.weight


def group_norm(x, norm):
    return F.group_norm(x.flatten(0, 1), norm.num_groups, norm.weight, norm.bias, norm.eps).view_as(x)


def delayed(x, steps):
    return F.pad(x, (0, 0, steps, 0))[:, : x.shape[1]]


def causal_convolution(x, taps):
    """The last axis of `taps` is the delay."""
    return sum(delayed(x, steps) * tap for steps, tap in enumerate(taps.unbind(-1)))


def rotary(x):
    length, width = x.shape[1], x.shape[-1]
    rates = 1 / 10000 ** (torch.arange(0, width, 2, device=x.device) / width)
    angles = torch.outer(torch.arange(length, device=x.device).float(), rates)[:, None]
    return rotated(x, angles.cos(), angles.sin())


def bit_linear(x, layer):
    """Inputs of 8 bits and ternary weights, with straight-through gradients."""
    x, weight = rms_norm(x, layer.norm), layer.weight
    up, gain = 127 / x.abs().amax(-1, keepdim=True).clamp(min=1e-5), 1 / weight.abs().mean().clamp(min=1e-5)
    x = x + ((x * up).round().clamp(-128, 127) / up - x).detach()
    return F.linear(x, weight + ((weight * gain).round().clamp(-1, 1) / gain - weight).detach())
