import torch

LIMIT = 20.0


def forward(gradient):
    assert gradient.dim() == 2
    norm = torch.sqrt((gradient * gradient).sum(1).sum() + 1e-6)
    if norm > LIMIT:
        return gradient / norm * LIMIT
    return gradient.clone()
