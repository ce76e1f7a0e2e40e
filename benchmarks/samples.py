"""PyTorch's operator samples as programs."""

import itertools
from collections.abc import Callable

import torch
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten


def samples_of(op, dtype: torch.dtype, count: int, requires_grad: bool = False) -> list:
    """Evenly spread. `op.sample_inputs` gives the same kinds, but inspects the whole stack each time, which is slow."""
    torch.manual_seed(0)
    samples = list(itertools.islice(op.sample_inputs_func(op, "cpu", dtype, requires_grad), 200))
    return samples[:: len(samples) // count + 1]


def as_program(function: Callable, sample, changes: dict | None = None) -> tuple[Callable, list[torch.Tensor]]:
    """A function of the sample's tensors, and those. `changes` replaces other arguments, by their `arguments_of`."""
    leaves, spec = tree_flatten((sample.input, sample.args, sample.kwargs))
    leaves = [(changes or {}).get(place, leaf) for place, leaf in enumerate(leaves)]
    places = [place for place, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]

    def program(*tensors):
        filled = list(leaves)
        for place, tensor in zip(places, tensors):
            filled[place] = tensor
        first, args, kwargs = tree_unflatten(filled, spec)
        return [leaf for leaf in tree_leaves(function(first, *args, **kwargs)) if isinstance(leaf, torch.Tensor)]

    return program, [leaves[place].detach().clone().requires_grad_(leaves[place].requires_grad) for place in places]


def arguments_of(sample) -> list:
    return tree_leaves((sample.input, sample.args, sample.kwargs))


def run_eagerly(program: Callable, inputs: list[torch.Tensor]) -> tuple[dict, dict]:
    """The results and the output gradients that were used, under structeq's names."""
    inputs = [tensor.detach().clone().requires_grad_(tensor.requires_grad) for tensor in inputs]
    torch.manual_seed(0)
    outputs = program(*inputs)
    results = {"output" if len(outputs) == 1 else f"output.{k}": output for k, output in enumerate(outputs)}
    cotangents = {name: torch.randn(o.shape, dtype=o.dtype) for name, o in results.items() if o.requires_grad}
    if cotangents:
        torch.autograd.backward([results[name] for name in cotangents], [g.clone() for g in cotangents.values()])
    gradients = {f"tensors.{k}.grad": tensor.grad for k, tensor in enumerate(inputs) if tensor.grad is not None}
    return results | gradients, cotangents
