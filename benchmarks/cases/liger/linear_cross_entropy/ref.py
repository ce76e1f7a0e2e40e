import torch
import torch.nn.functional as F

TOKENS, WIDTH, VOCABULARY = 8, 5, 11


def forward(hidden, weight, labels):
    return F.cross_entropy(hidden @ weight.T, labels)


def get_inputs():
    hidden, weight = (torch.randn(rows, WIDTH, requires_grad=True) for rows in (TOKENS, VOCABULARY))
    return [hidden, weight, torch.randint(VOCABULARY, (TOKENS,))]
