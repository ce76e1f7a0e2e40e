import torch
import torch.nn.functional as F


def forward_backward(logits, labels, keep):
    hot = F.one_hot(labels, logits.shape[1]).to(logits.dtype)
    lse = logits.logsumexp(1)
    log_pt = (logits * hot).sum(1) - lse
    pt = log_pt.exp()
    miss = 1 - pt
    worst, hardest = torch.topk(-miss * miss * log_pt, keep)
    weight = torch.zeros_like(pt).scatter_(0, hardest, 1.0 / keep)
    slope = miss * miss - 2 * miss * pt * log_pt
    grad = (weight * slope)[:, None] * (torch.exp(logits - lse[:, None]) - hot)
    return worst.sum() / keep, {"logits": grad}
