"""Short axes are enumerated, which hides both gaps and faults of the prover. These tests run it on long ones."""

from unittest import mock

import torch
from torch.utils._pytree import tree_leaves

from structeq.diagnose.refute.counterexamples import Search, SearchResult
from structeq.options import Options
from structeq.pipeline import compare_pair
from structeq.programs.loading import ObjectPair
from structeq.programs.program import Hooks

LONG = 101


def is_proved(reference, production, inputs, **options):
    """By the prover alone: no sample checks its proof, and nothing looks for a counterexample."""
    pair = ObjectPair(reference, production, inputs, Hooks(), None)
    with mock.patch.object(Search, "in_graphs", return_value=SearchResult()):
        return compare_pair(pair, Options(checks_proofs=False, blames=False, **options)).verdict == "equivalent"


def agree_eagerly(first, second, inputs):
    """In float64, with gradients, on the inputs and on the same rounded to a few values, which makes ties."""

    def results(program, values):
        leaves = [value.clone().requires_grad_(tensor.requires_grad) for value, tensor in zip(values, inputs)]
        outputs = tree_leaves(program(*leaves))
        for output in outputs:
            if output.requires_grad:
                output.backward(torch.arange(output.numel()).view_as(output).cos().to(output.dtype), retain_graph=True)
        return [*outputs, *(torch.zeros_like(leaf) if leaf.grad is None else leaf.grad for leaf in leaves)]

    wide = [tensor.detach().double() if tensor.is_floating_point() else tensor for tensor in inputs]
    return all(
        expected.shape == actual.shape and torch.allclose(expected, actual, equal_nan=True)
        for values in (wide, [value.round() for value in wide])
        for expected, actual in zip(results(first, values), results(second, values), strict=True)
    )


def check_triple(reference, right, wrong, inputs):
    """Real execution confirms both answers, and the prover gives them."""
    assert agree_eagerly(reference, right, inputs)
    assert not agree_eagerly(reference, wrong, inputs)
    assert is_proved(reference, right, inputs)
    assert not is_proved(reference, wrong, inputs)
