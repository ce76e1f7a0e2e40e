import torch


def forward(wave, filters):
    (batch, length), hop = wave.shape, filters.shape[1] // 2
    frames = wave.as_strided((batch, length // hop - 1, 2 * hop), (length, hop, 1))
    z = torch.einsum("bfw,kw->bfk", frames, filters)
    return torch.log1p(z * z), (frames, filters, z)


def backward(saved, dy):
    frames, filters, z = saved
    batch, count, hop = *frames.shape[:2], frames.shape[2] // 2
    dz = 2 * dy * z / (1 + z * z)
    dframes = dz @ filters
    dwave = dz.new_zeros(batch, (count + 1) * hop)
    dwave[:, :-hop] = dframes[..., :hop].reshape(batch, -1)
    dwave[:, hop:] += dframes[..., hop:].reshape(batch, -1)
    return dwave, torch.einsum("bfk,bfw->kw", dz, frames)
