"""Kernels with long loops. Each has a reference, and slips that make it wrong in one trip, at an end or throughout."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
import triton
import triton.language as tl


class Looping(NamedTuple):
    inputs: Callable  # of the length
    reference: Callable
    production: Callable  # of the slip, and then the inputs
    slips: tuple[str, ...]


def randn(*shapes):
    return [torch.randn(shape) for shape in shapes]


def attention(q, k, v, window=None):
    ahead = torch.arange(k.shape[1]) - torch.arange(q.shape[1])[:, None]
    hidden = ahead > 0 if window is None else (ahead > 0) | (ahead <= -window)
    return (q @ k.mT / 4).masked_fill(hidden, -torch.inf).softmax(-1) @ v


@triton.jit
def _causal(Q, K, V, OUT, T, ROWS: tl.constexpr, KEYS: tl.constexpr, SLIP: tl.constexpr):
    """Tiles of two sizes, a ragged end, pointers that advance, base 2, and a sum that starts at 1."""
    rows, keys, dims = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.arange(0, KEYS), tl.arange(0, 16)
    head = tl.program_id(1) * T * 16
    q = tl.load(Q + head + rows[:, None] * 16 + dims, mask=rows[:, None] < T, other=0.0)
    K += head + keys[:, None] * 16 + dims
    V += head + keys[:, None] * 16 + dims
    top, mass = tl.full([ROWS], -float("inf"), tl.float32), tl.full([ROWS], 1.0, tl.float32)
    total = tl.zeros([ROWS, 16], tl.float32)
    end = tl.minimum((tl.program_id(0) + 1) * ROWS, T)
    if SLIP == "stops a tile early":
        end = tl.maximum(end - KEYS, KEYS)
    for start in range(0, end, KEYS):
        inside = (start + keys < T)[:, None]
        scores = tl.dot(q, tl.load(K, mask=inside, other=0.0).T, input_precision="ieee")
        scores = tl.where(start + keys <= rows[:, None], scores, -float("inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        rate = 0.25 * 1.4426950408889634
        weights, shrink = tl.exp2((scores - new_top[:, None]) * rate), tl.exp2((top - new_top) * rate)
        mass = mass * shrink + tl.sum(weights, 1)
        if SLIP != "does not rescale":
            total *= shrink[:, None]
        total = tl.dot(weights, tl.load(V, mask=inside, other=0.0), total, input_precision="ieee")
        top = new_top
        K += KEYS * 16
        if SLIP != "does not advance":
            V += KEYS * 16
    tl.store(OUT + head + rows[:, None] * 16 + dims, total / mass[:, None], mask=rows[:, None] < T)


def causal(slip, q, k, v):
    out = torch.empty_like(q)
    _causal[(triton.cdiv(q.shape[1], 32), len(q))](q, k, v, out, q.shape[1], 32, 16, slip)
    return out


@triton.jit
def _windowed(Q, K, V, OUT, T, WINDOW, SLIP: tl.constexpr):
    """A row may see nothing in its first tile."""
    lanes, head = tl.arange(0, 16), tl.program_id(1) * T * 16
    rows = tl.program_id(0) * 16 + lanes
    q = tl.load(Q + head + rows[:, None] * 16 + lanes)
    top, mass = tl.full([16], -float("inf"), tl.float32), tl.zeros([16], tl.float32)
    total = tl.zeros([16, 16], tl.float32)
    reach = WINDOW - 16 if SLIP == "starts a tile late" else WINDOW
    for start in range(tl.maximum(tl.program_id(0) * 16 - reach, 0) // 16 * 16, (tl.program_id(0) + 1) * 16, 16):
        at, behind = head + (start + lanes)[:, None] * 16 + lanes, rows[:, None] - (start + lanes)
        scores = tl.dot(q, tl.load(K + at).T, input_precision="ieee") / 4
        scores = tl.where((behind >= 0) & (behind < WINDOW), scores, -float("inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        shift = new_top if SLIP == "has no guard" else tl.where(new_top == -float("inf"), 0.0, new_top)
        weights, shrink = tl.exp(scores - shift[:, None]), tl.exp(top - shift)
        mass = mass * shrink + tl.sum(weights, 1)
        total = total * shrink[:, None] + tl.dot(weights, tl.load(V + at), input_precision="ieee")
        top = new_top
    tl.store(OUT + head + rows[:, None] * 16 + lanes, total / mass[:, None])


def windowed(slip, q, k, v):
    out = torch.empty_like(q)
    _windowed[(q.shape[1] // 16, len(q))](q, k, v, out, q.shape[1], q.shape[1] // 64 * 16, slip)
    return out


@triton.jit
def _later_rows(X, OUT, T, SLIP: tl.constexpr):
    """It counts its trips from 0, and starts at a tile of its own."""
    lanes, own = tl.arange(0, 16), tl.program_id(0) * 16
    total = tl.zeros([16], tl.float32)
    for trip in range((T - own) // 16 - (SLIP == "misses the last trip")):
        later = own + trip * 16 + lanes
        is_later = later[None, :] >= own + lanes[:, None] + (SLIP == "misses the diagonal")
        total += tl.sum(tl.where(is_later, tl.sigmoid(tl.load(X + later))[None, :], 0.0), 1)
    tl.store(OUT + own + lanes, total)


def later_rows(slip, x):
    out = torch.empty_like(x)
    _later_rows[(len(x) // 16,)](x, out, len(x), slip)
    return out


@triton.jit
def _split_k(A, B, OUT, K, CHUNK, SLIP: tl.constexpr):
    lanes, total = tl.arange(0, 16), tl.zeros([16, 16], tl.float32)
    first = tl.program_id(0) * CHUNK
    for start in range(first + 16 * (SLIP == "skips the first trip"), tl.minimum(first + CHUNK, K), 16):
        inner = start + lanes
        limit = K - (SLIP == "drops the last column")
        left = tl.load(A + lanes[:, None] * K + inner, mask=inner < limit, other=0.0)
        right = tl.load(B + inner[:, None] * 16 + lanes, mask=inner[:, None] < K, other=0.0)
        total = tl.dot(left, right, total, input_precision="ieee")
    tl.atomic_add(OUT + lanes[:, None] * 16 + lanes, total)


def split_k(slip, a, b):
    out, chunk = a.new_zeros(16, 16), triton.cdiv(len(b), 64) * 16
    _split_k[(triton.cdiv(len(b), chunk),)](a, b, out, len(b), chunk, slip)
    return out


@triton.jit
def _persistent(X, OUT, SUMS, ROWS, SLIP: tl.constexpr):
    lanes, total = tl.arange(0, 8), tl.zeros([8], tl.float32)
    for row in range(tl.program_id(0), ROWS - (SLIP == "misses the last row"), tl.num_programs(0)):
        x = tl.load(X + row * 8 + lanes)
        tl.store(OUT + row * 8 + lanes, x - tl.sum(x) / 8)
        total = total * 0.5 + x * x if SLIP == "decays" else total + x * x
    tl.store(SUMS + tl.program_id(0) * 8 + lanes, total)


def persistent(slip, x):
    out, sums = torch.zeros_like(x), x.new_empty(7, 8)
    _persistent[(7,)](x, out, sums, len(x), slip)
    return out, sums.sum(0)


@triton.jit
def _softmax(X, OUT, N, SLIP: tl.constexpr):
    """Each lane keeps a maximum of its own, and the second pass runs backwards."""
    lanes, row = tl.arange(0, 16), tl.program_id(0) * N
    top, mass = tl.full([16], -float("inf"), tl.float32), tl.zeros([16], tl.float32)
    for start in range(0, N, 16):
        x = tl.load(
            X + row + start + lanes, mask=start + lanes < N, other=0.0 if SLIP == "pads with 0" else -float("inf")
        )
        new_top = tl.maximum(top, x)
        mass = tl.where(new_top == -float("inf"), mass, mass * tl.exp(top - new_top) + tl.exp(x - new_top))
        top = new_top
    peak = tl.max(top)
    total = tl.sum(mass * tl.exp(top - peak))
    for done in range(0, N - 16 * (SLIP == "leaves the first tile"), 16):
        at = (N - 1) // 16 * 16 - done + lanes
        tl.store(OUT + row + at, tl.exp(tl.load(X + row + at, mask=at < N) - peak) / total, mask=at < N)


def softmax(slip, x):
    out = torch.zeros_like(x)
    _softmax[(len(x),)](x, out, x.shape[1], slip)
    return out


@triton.jit
def _linear_attention(Q, K, V, OUT, T, SLIP: tl.constexpr):
    """It stores what depends on the state that it carries."""
    lanes, state = tl.arange(0, 16), tl.zeros([16, 16], tl.float32)
    for start in range(0, T, 16):
        at = (start + lanes)[:, None] * 16 + lanes
        q, k, v = tl.load(Q + at), tl.load(K + at), tl.load(V + at)
        if SLIP == "updates first":
            state = tl.dot(k.T, v, state, input_precision="ieee")
        local = tl.where(lanes[:, None] >= lanes, tl.dot(q, k.T, input_precision="ieee"), 0.0)
        tl.store(OUT + at, tl.dot(q, state, input_precision="ieee") + tl.dot(local, v, input_precision="ieee"))
        if SLIP != "updates first":
            state = tl.dot(k.T, v, state, input_precision="ieee")


def linear_attention(slip, q, k, v):
    out = torch.empty_like(q)
    _linear_attention[(1,)](q, k, v, out, len(q), slip)
    return out


@triton.jit
def _gated(G, X, OUT, T, SLIP: tl.constexpr):
    lanes, state = tl.arange(0, 4), tl.zeros([4], tl.float32)
    for step in range(T):
        gate, x = tl.exp(tl.load(G + step * 4 + lanes)), tl.load(X + step * 4 + lanes)
        state = gate * (state + x) if SLIP == "gates the input" else gate * state + x
        tl.store(OUT + step * 4 + lanes, state)


def gated(slip, g, x):
    out = torch.empty_like(x)
    _gated[(1,)](g, x, out, len(x), slip)
    return out


def gated_at_once(g, x):
    decay = g.cumsum(0)
    return (x * (-decay).exp()).cumsum(0) * decay.exp()


@triton.jit
def _nested(X, OUT, ROWS, N, SLIP: tl.constexpr):
    """Two sums and a minimum pass through two loops and a branch."""
    lanes, total, least = tl.arange(0, 4), tl.zeros([4], tl.float32), tl.full([4], float("inf"), tl.float32)
    for row in range(ROWS):
        for start in range(0, N, 4):
            x = tl.load(X + row * N + start + lanes)
            if row > (SLIP == "skips two rows"):
                total -= x
            least = tl.minimum(least, x)
    tl.store(OUT, tl.sum(total) + tl.min(least))


def nested(slip, x):
    out = x.new_empty(())
    _nested[(1,)](x, out, *x.shape, slip)
    return out


def one_tile_each(length):
    return randn(*[(2, length // 16 * 16, 16)] * 3)


LOOPING = {
    "causal": Looping(
        lambda n: randn(*[(2, n, 16)] * 3),
        attention,
        causal,
        ("stops a tile early", "does not rescale", "does not advance"),
    ),
    "windowed": Looping(
        one_tile_each,
        lambda q, k, v: attention(q, k, v, q.shape[1] // 64 * 16),
        windowed,
        ("starts a tile late", "has no guard"),
    ),
    "later rows": Looping(
        lambda n: randn((n // 16 * 16,)),
        lambda x: (x.sigmoid().expand(len(x), -1)).triu().sum(1),
        later_rows,
        ("misses the last trip", "misses the diagonal"),
    ),
    "split K": Looping(
        lambda n: randn((16, 4 * n), (4 * n, 16)),
        torch.matmul,
        split_k,
        ("skips the first trip", "drops the last column"),
    ),
    "persistent": Looping(
        lambda n: randn((n, 8)),
        lambda x: (x - x.mean(1, keepdim=True), x.square().sum(0)),
        persistent,
        ("misses the last row", "decays"),
    ),
    "softmax": Looping(
        lambda n: randn((3, n)),
        functools.partial(torch.softmax, dim=1),
        softmax,
        ("pads with 0", "leaves the first tile"),
    ),
    "linear attention": Looping(
        lambda n: randn(*[(n // 16 * 16, 16)] * 3),
        lambda q, k, v: (q @ k.T).tril() @ v,
        linear_attention,
        ("updates first",),
    ),
    "gated": Looping(lambda n: [-torch.rand(n, 4) / n, torch.randn(n, 4)], gated_at_once, gated, ("gates the input",)),
    "nested": Looping(lambda n: randn((n // 16, 48)), lambda x: x.amin() - x[1:].sum(), nested, ("skips two rows",)),
}
