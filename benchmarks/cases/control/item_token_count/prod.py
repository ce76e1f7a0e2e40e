import torch


def forward_backward(logits, labels):
    counted = labels != -100
    count = counted.sum().item()
    hit = torch.arange(logits.shape[1]) == labels[:, None]
    log_p = logits.log_softmax(1)
    loss = -torch.where(hit, log_p, 0).sum() / count
    d_logits = (log_p.exp() * counted[:, None] - hit.float()) / count
    return loss, (d_logits, None)
