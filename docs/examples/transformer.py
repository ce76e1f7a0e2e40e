"""A one-block transformer and its loss. Autograd supplies the backward."""

import torch
import torch.nn.functional as F
from torch import nn

VOCAB, WIDTH, HEADS, BATCH, LENGTH = 20, 12, 3, 2, 5


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(VOCAB, WIDTH)
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH, bias=False)
        self.up = nn.Linear(WIDTH, 4 * WIDTH, bias=False)
        self.down = nn.Linear(4 * WIDTH, WIDTH, bias=False)
        self.head = nn.Linear(WIDTH, VOCAB, bias=False)

    def forward(self, tokens, labels):
        x = self.embedding(tokens)
        q, k, v = self.qkv(x).view(BATCH, LENGTH, 3, HEADS, -1).permute(2, 0, 3, 1, 4)
        future = torch.ones(LENGTH, LENGTH, dtype=torch.bool).triu(1)
        scores = (q @ k.mT / 2).masked_fill(future, -torch.inf)
        weights = scores.softmax(-1)
        attended = x + (weights @ v).transpose(1, 2).flatten(2)
        gate = self.up(attended)
        hidden = F.silu(gate)
        logits = self.head(attended + self.down(hidden))
        return F.cross_entropy(logits.flatten(0, 1), labels.flatten())


def get_inputs():
    return [torch.randint(VOCAB, (BATCH, LENGTH)), torch.randint(VOCAB, (BATCH, LENGTH))]
