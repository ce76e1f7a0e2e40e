import math

import torch


def forward_backward(q, k, scale, tile):
    n = q.shape[0]
    scale2 = scale * math.log2(math.e)
    top, total = q.new_full((n,), -math.inf), q.new_zeros(n)
    for keys in k.split(tile):
        s = (q @ keys.t()) * scale2
        new_top = torch.maximum(top, s.amax(1))
        total = total * torch.exp2(top - new_top) + torch.exp2(s - new_top[:, None]).sum(1)
        top = new_top
    lse2 = top + torch.log2(total)
    loss = (lse2 * math.log(2) - scale * (q * k).sum(1)).mean()

    step = scale / n
    dq, dk = -k, -q
    for start in range(0, n, tile):
        keys = k[start : start + tile]
        p = torch.exp2((q @ keys.t()) * scale2 - lse2[:, None])
        dq += p @ keys
        dk[start : start + tile] += p.t() @ q
    return loss, {"q": dq * step, "k": dk * step}
