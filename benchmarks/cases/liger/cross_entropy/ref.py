import torch
import torch.nn.functional as F

TOKENS, VOCABULARY = 6, 11


def forward(logits, labels):
    return F.cross_entropy(30 * torch.tanh(logits / 30), labels, label_smoothing=0.1)


def get_inputs():
    return [torch.randn(TOKENS, VOCABULARY, requires_grad=True), torch.randint(VOCABULARY, (TOKENS,))]
