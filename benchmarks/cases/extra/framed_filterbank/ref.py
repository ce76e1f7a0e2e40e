import torch
import torch.nn.functional as F

B, FRAMES, HOP, BANDS = 2, 5, 3, 4


def forward(wave, filters):
    width = filters.shape[1]
    return torch.log1p(F.linear(wave.unfold(1, width, width // 2), filters) ** 2)


def get_inputs():
    return [torch.randn(B, (FRAMES + 1) * HOP, requires_grad=True), torch.randn(BANDS, 2 * HOP, requires_grad=True)]
