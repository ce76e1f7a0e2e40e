"""Flat buffers and shards: a graph against the same graph without them, and near misses that must stay unproved."""

import random

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.tensor import Shard

import structeq
from structeq.ir.evaluate import evaluate
from structeq.ir.graph import Graph, Meta
from structeq.normalise.unpacking import unpacked
from structeq.tracing import trace_function

SHAPES = [(5, 41), (205,), (41, 5), (7,)]


def random_program(seed):
    def program(*tensors):
        chance, flats = random.Random(seed), [own.reshape(-1) for own in tensors]
        totals = [flats[0].square().sum()]

        def stretch(length):
            flat = chance.choice([own for own in flats if len(own) >= length])
            start = chance.choice([0, len(flat) - length, chance.randrange(len(flat) - length + 1)])
            return flat[start : start + length]

        for _ in range(12):
            length = chance.choice([2, 7, 100, 105, 205])
            first, second = stretch(length), stretch(length)
            match chance.randrange(8):
                case 0:
                    flats.append(torch.cat([chance.choice(flats), first, first.new_zeros(3), second]))
                case 1:
                    flats.append(first * second + (torch.ones_like(first) * 3).sin())
                case 2:
                    flats.append((first / totals[-1].abs().add(1)).tanh().double().float())
                case 3:
                    flats.append(chance.choice([own for own in flats if len(own) >= 205]).clone())
                    flats[-1][-length:] = first
                case 4:
                    totals.append(first.sum() + second.square().sum() + totals[-1])
                case 5:
                    totals.append(torch.stack([first.norm(), second.norm(), chance.choice(flats).norm()]).norm())
                case 6:
                    totals.append((first.norm() ** 2 + first.norm() ** 2 + second.square().sum()) ** 0.5)
                case 7:
                    flats.append(torch.stack([first, second]).view(-1, 2).T.reshape(-1))
        return [*flats[len(tensors) :], *totals]

    return program


@pytest.mark.parametrize("seed", range(60))
def test_the_values_are_kept(seed):
    program, tensors = random_program(seed), [torch.randn(shape) for shape in SHAPES]
    leaves, results = trace_function(program, tuple(map(Meta.of, tensors)), {})
    graph, _ = unpacked(Graph(dict(zip(map(str, range(len(results))), results)), []))
    actual = evaluate(list(graph.results.values()), {leaf.op: tensor for leaf, tensor in zip(leaves, tensors)})
    torch.testing.assert_close(list(actual), program(*tensors), rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize(("shift", "verdict"), [(0, "equivalent"), (1, "different")])
def test_an_update_of_a_padded_flat_shard(shift, verdict):
    def reference(a, b, gradients):
        return a - gradients.sum(0)[:205].view_as(a), b - gradients.sum(0)[205:]

    def production(a, b, gradients):
        flat, own = F.pad(torch.cat([a.flatten(), b]), (0, 1)), a.new_empty(71)
        dist.reduce_scatter_tensor(own, F.pad(gradients[0], (shift, 1 - shift)))
        dist.all_gather_into_tensor(flat, flat.chunk(3)[dist.get_rank()] - own)
        return flat[:205].view_as(a), flat[205:212]

    inputs, layout = [torch.randn(5, 41), torch.randn(7), torch.randn(3, 212)], {"gradients": [Shard(0)]}
    assert structeq.compare(reference, production, inputs, mesh={"dp": 3}, placements=layout).verdict == verdict


@pytest.mark.parametrize("refills", [True, False])
def test_freed_storage_is_uninitialised(refills):
    def production(x):
        y = x * 2
        y.untyped_storage().resize_(0)
        y.untyped_storage().resize_(y.nbytes)
        return y.copy_(x * 2) if refills else y

    assert (structeq.compare(lambda x: x * 2, production, [torch.randn(4)]).verdict == "equivalent") == refills


@pytest.mark.parametrize(("device", "verdict"), [("meta", "equivalent"), ("cpu", "different")])
def test_a_layer_on_the_meta_device_draws_nothing(device, verdict):
    def production(x):
        torch.nn.Linear(4, 4, device=device)
        return x * 2

    assert structeq.compare(lambda x: x * 2, production, [torch.randn(4)]).verdict == verdict


@pytest.mark.parametrize(("offset", "verdict"), [(0, "equivalent"), (1, "different")])
def test_an_index_from_data_picks_along_an_axis_that_is_cut_into_groups(offset, verdict):
    def reference(x, w, chosen):
        return ((x @ w).tanh() * (chosen == torch.arange(120)[:, None])[..., None]).view(3, 40, 6, 5).sum(1).sum(0)

    def production(x, w, chosen):
        return torch.einsum("td,tdo->to", x, w[(chosen + offset) % 120 if offset else chosen]).tanh()

    inputs = [torch.randn(6, 4), torch.randn(120, 4, 5), torch.randint(120, (6,))]
    assert structeq.compare(reference, production, inputs, ranges={"chosen": (0, 119)}).verdict == verdict
