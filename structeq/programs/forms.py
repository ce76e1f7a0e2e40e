"""What the three forms of a program return, checked and named."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from structeq.errors import LoadError
from structeq.programs import trees
from structeq.programs.program import Instance, running_users_code
from structeq.programs.traced_number import Scalar
from structeq.runtime.patching import patched
from structeq.runtime.source import Site, definition_of, excerpt_of


def definition_site(instance: Instance) -> Site:
    frame = definition_of(instance.function)
    return Site((frame,) if frame else (), phase="forward")


def as_pair(instance: Instance, returned: Any) -> tuple[Any, Any]:
    if not isinstance(returned, tuple | list) or len(returned) != 2:
        second = "grads" if instance.form == "loss" else "saved"
        raise LoadError(
            f"the {instance.program.role} must return the pair (outputs, {second})",
            where=excerpt_of(instance.function),
            fix=f"end it with `return outputs, {second}`, with several outputs in a tuple of their own",
        )
    return returned[0], returned[1]


def named_outputs(outputs: Any) -> dict[str, Any]:
    is_single = isinstance(outputs, tuple | list) and len(outputs) == 1
    leaves = trees.named_leaves(outputs[0] if is_single else outputs, "output")
    return {name: _number_as_tensor(leaf) for name, leaf in leaves.items()}


def _number_as_tensor(leaf: Any) -> Any:
    """A Python number among the outputs is compared as a tensor is: over the reals, and for all inputs."""
    if isinstance(leaf, Scalar):
        return leaf.tensor.to(torch.get_default_dtype()) if leaf.tensor.is_floating_point() else leaf.tensor
    return torch.tensor(leaf) if isinstance(leaf, float) or (isinstance(leaf, int) and abs(leaf) < 2**63) else leaf


def differentiate(
    instance: Instance, pairs: Sequence[tuple[torch.Tensor, torch.Tensor]], retains_graph: bool = False
) -> None:
    """Run autograd from each output, with its gradient."""
    if pairs:
        with running_users_code(f"the {instance.program.role}'s backward"):
            torch.autograd.backward(
                [output for output, _ in pairs], [cotangent for _, cotangent in pairs], retains_graph
            )


@contextmanager
def anomalies_ignored() -> Iterator[None]:
    """Anomaly mode only raises on a NaN, which it looks for with a branch on every gradient."""
    switch, settings = torch.set_anomaly_enabled, (torch.is_anomaly_enabled(), torch.is_anomaly_check_nan_enabled())
    switch(False)
    try:
        with patched(torch, set_anomaly_enabled=lambda *args, **kwargs: None):
            yield
    finally:
        switch(*settings)


def leaves_given_none(outputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """A list that the backward pass fills: the leaves behind each gradient that a custom backward leaves out."""
    leaves: list[torch.Tensor] = []

    def note(receivers: list[Any], gradients: Sequence[torch.Tensor | None], arriving: Any) -> None:
        leaves.extend(_leaves_of([node for node, gradient in zip(receivers, gradients) if gradient is None]))

    for node in _autograd_nodes([output.grad_fn for output in outputs]):
        if isinstance(node, torch.autograd.function.BackwardCFunction):
            hookable: Any = node
            hookable.register_hook(functools.partial(note, [receiver for receiver, _ in hookable.next_functions]))
    return leaves


def leaves_behind(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    return [*(tensor for tensor in tensors if tensor.is_leaf), *_leaves_of([tensor.grad_fn for tensor in tensors])]


def _leaves_of(roots: Sequence[Any]) -> list[torch.Tensor]:
    return [node.variable for node in _autograd_nodes(roots) if node.name() == "torch::autograd::AccumulateGrad"]


def _autograd_nodes(roots: Sequence[Any]) -> list[Any]:
    nodes = list(dict.fromkeys(root for root in roots if root is not None))
    seen = {None, *nodes}
    for node in nodes:
        for receiver, _ in node.next_functions:
            if receiver not in seen:
                seen.add(receiver)
                nodes.append(receiver)
    return nodes


def named_gradients(
    instance: Instance, gradients: Any, arguments: Mapping[str, Any], tensors: Mapping[str, torch.Tensor]
) -> dict[str, torch.Tensor]:
    where = excerpt_of(getattr(instance.target, "backward", instance.function))
    if not isinstance(gradients, Mapping):
        entries = list(gradients) if isinstance(gradients, tuple | list) else [gradients]
        if len(entries) != len(arguments):
            raise LoadError(
                f"the {instance.program.role} returned {len(entries)} gradient(s) for {len(arguments)} input(s)",
                where=where,
                fix=f"return one entry for each of {', '.join(arguments)}, with None for those that have "
                "no gradient, or a dict keyed by argument and parameter names",
            )
        gradients = dict(zip(arguments, entries))
    named: dict[str, Any] = {}
    for key, tree in gradients.items():
        named |= {name: leaf for name, leaf in trees.named_leaves(tree, key).items() if leaf is not None}
    for name, gradient in named.items():
        if name not in tensors or not isinstance(gradient, torch.Tensor):
            problem = "is not a tensor" if name in tensors else "names no tensor argument or parameter"
            raise LoadError(
                f"the gradient for {name!r} {problem}",
                where=where,
                fix=f"return tensors or None for these names: {', '.join(list(tensors)[:8])}",
            )
    return named
