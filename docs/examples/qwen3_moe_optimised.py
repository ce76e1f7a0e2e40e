"""qwen3_moe.py's step with fused QKV, recomputed layers, grouped experts, a chunked loss and Triton kernels."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from qwen3_moe import EXPERT_DIM, EXPERTS, HEAD_DIM, HEADS, HIDDEN, KV_HEADS, LAYERS, TOP_K, VOCAB
from torch import nn

EPSILON, ROPE_BASE, LOSS_CHUNKS = 1e-6, 10000.0, 3
GROUP = HEADS // KV_HEADS


@triton.jit
def norm_forward_kernel(X, W, Y, RSTD, width, epsilon, BLOCK: tl.constexpr):
    row, columns = tl.program_id(0), tl.arange(0, BLOCK)
    inside = columns < width
    x = tl.load(X + row * width + columns, mask=inside, other=0.0)
    rstd = tl.rsqrt(tl.sum(x * x) / width + epsilon)
    tl.store(RSTD + row, rstd)
    tl.store(Y + row * width + columns, x * rstd * tl.load(W + columns, mask=inside), mask=inside)


@triton.jit
def norm_backward_kernel(X, W, RSTD, DY, DX, width, BLOCK: tl.constexpr):
    row, columns = tl.program_id(0), tl.arange(0, BLOCK)
    inside, rstd = columns < width, tl.load(RSTD + row)
    unit = tl.load(X + row * width + columns, mask=inside, other=0.0) * rstd
    d_unit = tl.load(DY + row * width + columns, mask=inside, other=0.0) * tl.load(W + columns, mask=inside, other=0.0)
    radial = tl.sum(d_unit * unit) / width
    tl.store(DX + row * width + columns, (d_unit - unit * radial) * rstd, mask=inside)


def norm_forward(x, weight):
    x, width = x.contiguous(), len(weight)
    y, rstd = torch.empty_like(x), x.new_empty(*x.shape[:-1], 1)
    norm_forward_kernel[(rstd.numel(),)](x, weight, y, rstd, width, EPSILON, BLOCK=triton.next_power_of_2(width))
    return y, (x, weight, rstd)


def norm_backward(saved, d_y, grads):
    x, weight, rstd = saved
    d_x, d_y, width = torch.empty_like(x), d_y.contiguous(), len(weight)
    norm_backward_kernel[(rstd.numel(),)](x, weight, rstd, d_y, d_x, width, BLOCK=triton.next_power_of_2(width))
    grads[weight] = (d_y * (x * rstd)).flatten(0, -2).sum(0)
    return d_x


def rotated(x, cos, sin):
    low, high = x.chunk(2, -1)
    return torch.cat((low * cos - high * sin, high * cos + low * sin), -1)


def attention_forward(layer, x, cos, sin):
    batch, seq, _ = x.shape
    q, k, v = (x @ layer.qkv.T).unflatten(-1, (-1, HEAD_DIM)).split((HEADS, KV_HEADS, KV_HEADS), 2)
    (q, saved_q), (k, saved_k) = norm_forward(q, layer.q_norm), norm_forward(k, layer.k_norm)
    q, k = rotated(q, cos, sin).unflatten(2, (KV_HEADS, GROUP)), rotated(k, cos, sin)
    future = torch.ones(seq, seq, dtype=torch.bool, device=x.device).triu(1)
    scores = torch.einsum("bqhgd,bkhd->bhgqk", q, k) * HEAD_DIM**-0.5
    weights = scores.masked_fill(future, -torch.inf).softmax(-1)
    mixed = torch.einsum("bhgqk,bkhd->bqhgd", weights, v).reshape(batch, seq, -1)
    return mixed @ layer.out.T, (x, q, k, v, weights, mixed, saved_q, saved_k)


def attention_backward(layer, saved, d_out, cos, sin, grads):
    x, q, k, v, weights, mixed, saved_q, saved_k = saved
    grads[layer.out] = d_out.flatten(0, 1).T @ mixed.flatten(0, 1)
    d_mixed = (d_out @ layer.out).view_as(q)
    d_v = torch.einsum("bhgqk,bqhgd->bkhd", weights, d_mixed)
    d_weights = torch.einsum("bqhgd,bkhd->bhgqk", d_mixed, v)
    d_scores = weights * (d_weights - (d_weights * weights).sum(-1, keepdim=True)) * HEAD_DIM**-0.5
    d_q = torch.einsum("bhgqk,bkhd->bqhgd", d_scores, k).flatten(2, 3)
    d_k = torch.einsum("bhgqk,bqhgd->bkhd", d_scores, q)
    d_q = norm_backward(saved_q, rotated(d_q, cos, -sin), grads)
    d_k = norm_backward(saved_k, rotated(d_k, cos, -sin), grads)
    d_qkv = torch.cat((d_q, d_k, d_v), 2).flatten(2)
    grads[layer.qkv] = d_qkv.flatten(0, 1).T @ x.flatten(0, 1)
    return d_qkv @ layer.qkv


def experts_forward(layer, x):
    tokens = x.flatten(0, 1)
    probabilities = (tokens @ layer.router.T).softmax(-1)
    top, chosen = probabilities.topk(TOP_K)
    total = top.sum(-1, keepdim=True)
    shares = top / total
    experts, order = chosen.flatten().sort()
    ends = experts.float().histc(EXPERTS, 0, EXPERTS - 1).cumsum(0, dtype=torch.int32)
    rows = tokens[order // TOP_K]
    gate, up = torch._grouped_mm(rows, layer.gate_up.mT, ends).chunk(2, -1)
    hidden = F.silu(gate) * up
    outputs = torch._grouped_mm(hidden, layer.down.mT, ends)
    outputs = torch.empty_like(outputs).index_copy(0, order, outputs).unflatten(0, (-1, TOP_K))
    saved = tokens, probabilities, chosen, total, shares, order, ends, rows, gate, up, hidden, outputs
    return (outputs * shares[..., None]).sum(1).view_as(x), saved


def experts_backward(layer, saved, d_out, grads):
    tokens, probabilities, chosen, total, shares, order, ends, rows, gate, up, hidden, outputs = saved
    d_mixed = d_out.flatten(0, 1)[:, None]
    d_outputs = (d_mixed * shares[..., None]).flatten(0, 1)[order]
    grads[layer.down] = torch._grouped_mm(d_outputs.T, hidden, ends)
    d_hidden, sigmoid = torch._grouped_mm(d_outputs, layer.down, ends), gate.sigmoid()
    d_gate_up = torch.cat((d_hidden * up * sigmoid * (1 + gate * (1 - sigmoid)), d_hidden * gate * sigmoid), -1)
    grads[layer.gate_up] = torch._grouped_mm(d_gate_up.T, rows, ends)
    d_tokens = torch.zeros_like(tokens).index_add(0, order // TOP_K, torch._grouped_mm(d_gate_up, layer.gate_up, ends))
    d_shares = (d_mixed * outputs).sum(-1)
    d_top = (d_shares - (d_shares * shares).sum(-1, keepdim=True)) / total
    d_probabilities = torch.zeros_like(probabilities).scatter(-1, chosen, d_top)
    d_logits = probabilities * (d_probabilities - (d_probabilities * probabilities).sum(-1, keepdim=True))
    grads[layer.router] = d_logits.T @ tokens
    return (d_tokens + d_logits @ layer.router).view_as(d_out)


def layer_forward(layer, x, cos, sin):
    normed, saved_first = norm_forward(x, layer.attention_norm)
    attended, saved_attention = attention_forward(layer, normed, cos, sin)
    x = x + attended
    normed, saved_second = norm_forward(x, layer.experts_norm)
    mixed, saved_experts = experts_forward(layer, normed)
    return x + mixed, (saved_first, saved_attention, saved_second, saved_experts)


def layer_backward(layer, x, d_x, cos, sin, grads):
    """Only the layer's input was kept."""
    saved_first, saved_attention, saved_second, saved_experts = layer_forward(layer, x, cos, sin)[1]
    d_x = d_x + norm_backward(saved_second, experts_backward(layer, saved_experts, d_x, grads), grads)
    return d_x + norm_backward(saved_first, attention_backward(layer, saved_attention, d_x, cos, sin, grads), grads)


def chunked_loss(head, hidden, targets, grads):
    """The loss and the gradient of `hidden`, with the logits of one chunk at a time."""
    counted = targets != -100
    count, total, d_chunks = counted.sum(), 0, []
    grads[head] = torch.zeros_like(head)
    for rows, labels, kept in zip(*(tensor.chunk(LOSS_CHUNKS) for tensor in (hidden, targets, counted))):
        log_probabilities = (rows @ head.T).log_softmax(-1)
        is_label = torch.arange(VOCAB, device=rows.device) == labels[:, None]
        total = total - torch.where(is_label, log_probabilities, 0).sum()
        d_logits = torch.where(kept[:, None], (log_probabilities.exp() - is_label.float()) / count, 0)
        grads[head] += d_logits.T @ rows
        d_chunks.append(d_logits @ head)
    return total / count, torch.cat(d_chunks)


def parameter(*shape):
    return nn.Parameter(torch.empty(shape))


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention_norm, self.experts_norm = parameter(HIDDEN), parameter(HIDDEN)
        self.qkv, self.out = parameter((HEADS + 2 * KV_HEADS) * HEAD_DIM, HIDDEN), parameter(HIDDEN, HEADS * HEAD_DIM)
        self.q_norm, self.k_norm = parameter(HEAD_DIM), parameter(HEAD_DIM)
        self.router = parameter(EXPERTS, HIDDEN)
        self.gate_up, self.down = parameter(EXPERTS, 2 * EXPERT_DIM, HIDDEN), parameter(EXPERTS, HIDDEN, EXPERT_DIM)


class ModelNew(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.norm, self.head = parameter(VOCAB, HIDDEN), parameter(HIDDEN), parameter(VOCAB, HIDDEN)
        self.layers = nn.ModuleList(Layer() for _ in range(LAYERS))

    @torch.no_grad()
    def forward_backward(self, input_ids, labels):
        frequencies = 1 / ROPE_BASE ** (torch.arange(0, HEAD_DIM, 2, device=labels.device).float() / HEAD_DIM)
        angles = torch.arange(labels.shape[1], device=labels.device).float()[:, None, None] * frequencies
        cos, sin, grads = angles.cos(), angles.sin(), {}
        states = [F.embedding(input_ids, self.embedding)]
        for layer in self.layers:
            states.append(layer_forward(layer, states[-1], cos, sin)[0])
        hidden, saved_norm = norm_forward(states.pop(), self.norm)
        targets = F.pad(labels[:, 1:], (0, 1), value=-100)
        loss, d_hidden = chunked_loss(self.head, hidden.flatten(0, 1), targets.flatten(), grads)
        d_x = norm_backward(saved_norm, d_hidden.view_as(hidden), grads)
        for layer in reversed(self.layers):
            d_x = layer_backward(layer, states.pop(), d_x, cos, sin, grads)
        grads[self.embedding] = torch.zeros_like(self.embedding).index_add(0, input_ids.flatten(), d_x.flatten(0, 1))
        return loss, {name: grads[tensor] for name, tensor in self.named_parameters()}


def convert_state_dict(state):
    converted = {
        "embedding": state["lm.model.embed_tokens.weight"],
        "norm": state["lm.model.norm.weight"],
        "head": state["lm.lm_head.weight"],
    }
    names = {
        "attention_norm": "input_layernorm.weight",
        "experts_norm": "post_attention_layernorm.weight",
        "out": "self_attn.o_proj.weight",
        "q_norm": "self_attn.q_norm.weight",
        "k_norm": "self_attn.k_norm.weight",
        "router": "mlp.gate.weight",
        "gate_up": "mlp.experts.gate_up_proj",
        "down": "mlp.experts.down_proj",
    }
    for index in range(LAYERS):
        prefix = f"lm.model.layers.{index}."
        converted |= {f"layers.{index}.{own}": state[prefix + theirs] for own, theirs in names.items()}
        converted[f"layers.{index}.qkv"] = torch.cat([state[f"{prefix}self_attn.{n}_proj.weight"] for n in "qkv"])
    return converted
