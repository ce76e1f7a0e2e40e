import torch
import torch.nn.functional as F

TOKENS, CLASSES = 7, 5


def forward(logits, labels):
    return F.cross_entropy(logits, labels, ignore_index=-100)


def get_inputs():
    labels = torch.randint(CLASSES, (TOKENS,))
    labels[2] = -100
    return [torch.randn(TOKENS, CLASSES, requires_grad=True), labels]
