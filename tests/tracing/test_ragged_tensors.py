"""Shapes that depend on data: each graph against eager execution, on empty, full and mixed selections."""

import pytest
import torch
import torch.nn.functional as F

import structeq
from structeq.errors import CaptureError

ROWS = 9

# `m` is a mask of rows, `n` holds three lengths up to 3, and `i` a row's number for each row.
PROGRAMS = """
x[m].sum(0)
x[m].log().sum(0) * 0 + x[m].exp().mean(0).nan_to_num()
x[m].T @ x[m]
x[m].T @ w[m]
(x[m] @ x[m].T).sum()
(x[m] @ x[~m].T).exp().sum()
(x[m] @ x[m].T).softmax(-1).square().sum()
(x[m] @ x[m].T).tril().sum() + (x[m] @ w[m].T).triu(1).sum()
(x[m] + 1).prod(0)
x[m].logsumexp(0).clamp(min=-9)
x[m].cumsum(0).square().sum(0)
x[m].log_softmax(0).sum(0)
x[m].softmax(1).square().sum(0)
x[m].square().sum(0) / (x[m].shape[0] + 1)
x * x[m].numel() + len(x[~m])
x[m][1:].sum(0) + x[m][:2].sum(0) * 2 + x[m][-2:].sum(0) * 3 + x[m][:-1].sum(0) * 5
x[m][x[m][:, 0] > 0].sum(0)
x[m].flip(0).cumsum(0).square().sum(0)
torch.cat([x[m], w[~m]]).cumsum(0).square().sum(0)
torch.cat([x[m], w[~m]]) * x
torch.cat([x[m], w]).detach().amax(0) * x
torch.cat([x[m], w[m]], 1).sum(0)
torch.stack([x[m], w[m]]).sum(1)
x[x > 0].sum()
x[x > 0].cumsum(0).sum()
x[:, w[0] > 0].sum(1)
x.masked_select(m[:, None]).view(-1, 4).square().sum(0)
x.masked_select(m[:, None]).cumsum(0).sum()
x.masked_select(w[0] > 0).cumsum(0).sum()
x.masked_scatter(w > 0, x * 2)
m.nonzero().sum() * x
(w > 0).nonzero().sum(0) * x[:, :2]
x[torch.where(w > 0)].square().sum()
x[m].reshape(-1).cumsum(0).sum() + x[m].view(-1, 2, 2).sum((0, 2))
x[m].flatten(0, 1).unflatten(0, (-1, 2)).sum(0)
(x[m] * torch.arange(x[m].shape[0])[:, None]).sum(0)
x[m].new_ones(x[m].shape[0], 2).sum(0) * x[0, :2]
torch.ones_like(x[m]).sum(0) * x
(x[m] > 0).any(0) * x + (x[m] > 0).all(0) * w
x.index_put((m,), w[m])
x.index_put((m,), w[0])
x.index_put((m,), w[:1])
x.index_put((m,), w[0], accumulate=True)
x.index_put((m,), w[m][:, :1])
x.index_put((i[m],), w[m], accumulate=True)
x.index_put((i[m],), w[0], accumulate=True)
x.index_put((i[m],), w[0, 0], accumulate=True)
x.index_put((i[m],), torch.tensor(2.0))
x.index_put((i[m], i[m] % 4), w[0, :1], accumulate=True)
x.index_put((w > 0,), w[w > 0] * 2)
x.index_add(0, i[m], w[m], alpha=2)
x.index_copy(0, m.nonzero()[:, 0], w[m])
x.index_fill(0, i[m], 3.0)
x.scatter_add(0, i[m][:, None].expand(-1, 4), w[m])
x.gather(0, i[m][:, None].expand(-1, 4)).sum(0)
x[m].gather(1, i[m][:, None] % 4).sum(0)
F.embedding(i[m], x).sum(0)
F.one_hot(i[m], 9).sum(0)[:, None] * x
i[m].bincount(minlength=9)[:, None] * x
F.cross_entropy(x[m], i[m] % 4, reduction="sum")
F.cross_entropy(x[m], i[m] % 4, reduction="none").sum()
F.mse_loss(x[m], w[m], reduction="sum")
F.layer_norm(x[m], [4], w[0], w[1]).square().sum(0)
F.linear(x[m], w, x[:, 0]).relu().sum(0)
F.silu(x[m]).sum(0) + F.gelu(w[m]).sum(0) + F.normalize(x[m]).sum(0)
x[m].norm(dim=1).sum() + x[m].var(1).sum()
x[m].topk(2).values.sum(0) + x[m].sort(1).values[:, :2].sum(0)
torch.einsum("td,te->de", x[m], w[m])
x[: n[0]].sum(0) + x[n[0] : n[0] + n[1]].sum(0) * 2 + x[-n[2] :].sum(0) * 3
x[n[0] : n[1]].sum(0)
x[n[0] * 4 :].cumsum(0).sum(0)
x[n[0].item()] + x.narrow(0, int(n[0]), int(n[1])).sum(0)
x[: int(n[0])].T @ w[int(n[1]) : int(n[1] + n[0])]
torch.stack([part.sum(0) for part in x[: n.sum()].split(n.tolist())])
torch.stack([part.sum(0) for part in x.tensor_split(n.cumsum(0).tolist())])
torch.cat([part * k for k, part in enumerate(x.split([*n.tolist(), 9 - int(n.sum())]))])
x[:3].repeat_interleave(n, 0).cumsum(0).sum(0)
torch.cat([torch.arange(k) for k in n.tolist()]).sum() * x
torch.zeros(n[0].item(), 4).add(x[0]).sum(0)
F.pad(x[m], (0, 0, 0, 9 - x[m].shape[0]))
F.scaled_dot_product_attention(x[m], w[m], x[m], is_causal=True).sum(0)
assigned(x, m, w[m] * 2)
assigned(assigned(x, i == 0, w[i == 0]), i == 1, w[i == 1] * 2)
assigned(x, slice(n[0], n[0] + n[1]), w[: n[1]])
assigned(x, slice(n[0], n[1]), 7.0)
skipping(x, i % 3)
""".strip().splitlines()


def assigned(x, index, value):
    x = x.clone()
    x[index] = value
    return x


def skipping(x, ids):
    y = torch.zeros_like(x)
    for expert in range(3):
        (at,) = torch.where(ids == expert)
        if at.numel() == 0:
            continue
        y.index_add_(0, at, x[at].tanh() * expert)
    return y


def program_of(text):
    return eval(f"lambda x, w, m, n, i: {text}", globals() | {"F": F})


def inputs_of(seed):
    torch.manual_seed(seed)
    mask = torch.rand(ROWS) < [0.5, 0.0, 1.0, 0.2, 0.8][seed]
    lengths = torch.tensor([[2, 1, 3], [0, 0, 0], [3, 3, 3], [1, 0, 2], [3, 1, 0]][seed])
    floats = (torch.rand(ROWS, 4, requires_grad=True), torch.randn(ROWS, 4, requires_grad=True))
    return [*floats, mask, lengths, torch.randint(ROWS, (ROWS,))]


def bounded(program):
    return lambda x, w, m, n, i: program(x, w, m, n.clamp(0, 3), i.clamp(0, ROWS - 1))


@pytest.mark.parametrize("text", PROGRAMS)
def test_the_graph_computes_what_the_program_does(text):
    program = bounded(program_of(text))
    graph = structeq.capture(program, inputs_of(0))
    for seed in range(5):
        inputs = inputs_of(seed)
        output = program(*inputs)
        cotangent = torch.randn_like(output)
        gradients = torch.autograd.grad(output, inputs[:2], cotangent, allow_unused=True, materialize_grads=True)
        results = graph(*inputs, cotangent)
        for name, expected in zip(("output", "x.grad", "w.grad"), (output, *gradients)):
            actual = results.get(name, torch.zeros_like(expected))
            torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4, equal_nan=True)


@pytest.mark.parametrize("text", ["x[m].roll(1, 0).cumsum(0).sum(0)", "x[m].median(0).values", "x[m][::2].sum(0)"])
def test_an_op_that_sees_positions_is_refused_by_name(text):
    with pytest.raises(CaptureError, match=r"(roll|median|slice) has no rule"):
        structeq.capture(program_of(text), inputs_of(0))
