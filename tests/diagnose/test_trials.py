"""Blame tries edits on real kernels, some of which crash the process on operands that nobody validated."""

import pytest
import torch
import torch.nn.functional as F

from structeq.diagnose.blame import edits
from structeq.diagnose.blame.trials import recompute
from structeq.ir.graph import Meta, Node, Variable
from structeq.runtime.source import Site

aten = torch.ops.aten


def traced(op, *args):
    """A node for the call, and a function that reads nodes' values."""
    values = {leaf(a): a for a in args if isinstance(a, torch.Tensor)}
    operands = iter(values)
    node_args = [next(operands) if isinstance(a, torch.Tensor) else a for a in args]
    return Node(op, node_args, {}, None, Site()), values


def leaf(value):
    return Node(Variable("x", "input", Meta.of(value)), (), {}, Meta.of(value), Site())


@pytest.mark.parametrize("other", [torch.ones(1, 3, 4, 8), torch.ones(1, 2, 4, 8, dtype=torch.long)])
def test_a_kernel_gets_no_other_shape_or_dtype(other):
    node, values = traced(aten._scaled_dot_product_flash_attention_for_cpu.default, *torch.randn(3, 1, 2, 4, 8))
    values[new := leaf(other)] = other
    key = node.inputs[1]
    for change in (
        edits.reading({key: new}),
        edits.with_argument("key", new),
        edits.with_operand_edited("key", lambda value, read: other),
    ):
        with pytest.raises(ValueError, match="not validated"):
            change(node, values.get)
    with pytest.raises(ValueError, match="not validated"):
        recompute(node, (values | {key: other}).get)
    query, key, value = list(values.values())[:3]
    swapped = edits.swapped("key", "value")(node, values.get)[0]
    torch.testing.assert_close(swapped, F.scaled_dot_product_attention(query, value, key))


def test_a_kernel_gets_no_other_indices():
    x = torch.randn(1, 4, 4)
    pooled, indices = F.max_pool2d(x, 2, return_indices=True)
    settings = [2, 2], [2, 2], [0, 0], [1, 1], False
    node, values = traced(aten.max_pool2d_with_indices_backward.default, pooled, x, *settings, indices)
    values[far := leaf(indices)] = indices + 10**9
    assert recompute(node, values.get).shape == x.shape
    with pytest.raises(ValueError, match="trusts its indices"):
        edits.reading({node.inputs[-1]: far})(node, values.get)
