"""The judge: both programs, executed in float64. Ranks are threads."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import torch
import torch.distributed as dist

from benchmarks.fuzzer.programs import Setting
from structeq.ir.precision import Float64

RANKS = 2
TRIES = 12


class Threads:
    """The part of `torch.distributed` that random programs use."""

    def __init__(self) -> None:
        self.local, self.offers = threading.local(), [None] * RANKS
        self.barrier = threading.Barrier(RANKS, timeout=60)

    def get_rank(self) -> int:
        return self.local.rank

    def everyones(self, tensor: torch.Tensor) -> list[torch.Tensor]:
        self.offers[self.get_rank()] = tensor.clone()
        self.barrier.wait()
        offers = list(self.offers)
        self.barrier.wait()
        return offers

    def all_reduce(self, tensor: torch.Tensor) -> None:
        tensor.copy_(sum(self.everyones(tensor)))

    def all_gather(self, pieces: list[torch.Tensor], tensor: torch.Tensor) -> None:
        for piece, offer in zip(pieces, self.everyones(tensor)):
            piece.copy_(offer)

    def all_to_all_single(self, received: torch.Tensor, sent: torch.Tensor) -> None:
        received.copy_(torch.stack([offer[self.get_rank()] for offer in self.everyones(sent)]))

    def run(self, job: Callable) -> list:
        def as_rank(rank: int):
            self.local.rank = rank
            return job()

        names = ("get_rank", "all_reduce", "all_gather", "all_to_all_single")
        with (
            Float64(),  # it sets the default dtype, which threads share
            mock.patch.multiple(dist, **{name: getattr(self, name) for name in names}),
            ThreadPoolExecutor() as pool,
        ):
            return list(pool.map(as_rank, range(RANKS)))


def results(program: Callable, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
    """The outputs, the gradients, and the final values of the inputs."""
    inputs = [t.detach().double().requires_grad_(t.requires_grad) if t.is_floating_point() else t for t in inputs]
    torch.default_generator.manual_seed(0)
    with Float64():
        outputs = program(*inputs)
        differentiable = [output for output in outputs if output.requires_grad]
        weights = [torch.arange(1.0, 1 + output.numel()).view_as(output).sin() for output in differentiable]
        torch.autograd.backward(differentiable, weights)
    gradients = [torch.zeros_like(t) if t.grad is None else t.grad for t in inputs if t.requires_grad]
    return [value.detach() for value in (*outputs, *gradients, *inputs) if value.is_floating_point()]


def on_every_rank(program: Callable, inputs: list[torch.Tensor], is_sharded: bool) -> list[list[torch.Tensor]]:
    return Threads().run(lambda: results(program, inputs)) if is_sharded else [results(program, inputs)]


def differ_on(reference: Callable, production: Callable, inputs: list[torch.Tensor], is_sharded: bool) -> bool:
    """Where terms cancel, rounding errors are a share of the largest element."""
    expected, *_ = on_every_rank(reference, inputs, is_sharded)
    return all(value.isfinite().all() for value in expected) and not all(
        torch.allclose(wanted, found, rtol=1e-7, atol=max(1e-8, 1e-11 * wanted.abs().max().item()))
        for replica in on_every_rank(production, inputs, is_sharded)
        for wanted, found in zip(expected, replica, strict=True)
    )


def differ(reference: Callable, production: Callable, setting: Setting, tries: int = TRIES) -> bool:
    """One generic input of the `tries` decides. On a grid it takes four, as rounding may move a value across a kink."""

    def differences(step: float, count: int) -> Iterator[bool]:
        for seed in range(count):
            yield differ_on(reference, production, setting.tensors(seed, step), setting.is_sharded)

    with mock.patch("torch.cond", lambda test, yes, no, operands: (yes if test else no)(*operands)):
        return any(differences(0.0, tries)) or all(differences(0.5, 4)) or all(differences(1.0, 4))
