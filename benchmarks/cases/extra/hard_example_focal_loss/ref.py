import torch

N, CLASSES, KEEP = 6, 5, 3


def forward(logits, labels, keep):
    log_pt = logits.log_softmax(1).gather(1, labels[:, None])[:, 0]
    return (-((1 - log_pt.exp()) ** 2) * log_pt).topk(keep).values.mean()


def get_inputs():
    return [torch.randn(N, CLASSES, requires_grad=True), torch.randint(CLASSES, (N,)), KEEP]
