"""Code for a GPU draws from CUDA's generator, which the CPU's functions do not move."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import structeq


def dropout(x):
    return F.dropout(x.cuda(), 0.5)


def against_dropout(production):
    return structeq.compare(dropout, production, [torch.randn(8, requires_grad=True)])


def redrawing(save, restore):
    """Dropout that saves the generator's state instead of its mask."""

    class Dropout(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.state = save()
            return dropout(x)

        @staticmethod
        def backward(ctx, dy):
            now = save()
            restore(ctx.state)
            dx = dropout(dy)
            restore(now)
            return dx

    return Dropout.apply


def restore_both(state):
    torch.set_rng_state(state[0])
    torch.cuda.set_rng_state(state[1], device=0)


def restore_cuda_to_where_it_is(state):
    torch.set_rng_state(state)
    torch.cuda.set_rng_state(torch.cuda.get_rng_state())


def restore_lazily(state):
    torch.cuda._lazy_call(lambda: torch.cuda.default_generators[0].set_state(state))


@pytest.mark.parametrize(
    ("save", "restore", "verdict"),
    [
        (lambda: torch.cuda.get_rng_state(), lambda state: torch.cuda.set_rng_state(state), "equivalent"),
        (lambda: torch.cuda.get_rng_state_all(), lambda states: torch.cuda.set_rng_state_all(states), "equivalent"),
        (lambda: (torch.get_rng_state(), torch.cuda.get_rng_state()), restore_both, "equivalent"),
        (lambda: torch.cuda.get_rng_state(), restore_lazily, "equivalent"),
        (lambda: None, lambda state: None, "different"),
        (lambda: torch.get_rng_state(), lambda state: torch.set_rng_state(state), "unknown"),
        (torch.get_rng_state, torch.set_rng_state, "unknown"),
        (torch.get_rng_state, lambda state: torch.default_generator.set_state(state), "unknown"),
        (torch.get_rng_state, lambda state: restore_both((state, torch.cuda.get_rng_state())), "different"),
        (torch.get_rng_state, restore_cuda_to_where_it_is, "unknown"),
    ],
    ids=["cuda", "all", "both", "lazily", "neither", "CPU", "CPU, imported", "CPU, directly", "stale", "CUDA in vain"],
)
def test_drawing_a_mask_again(save, restore, verdict):
    report = against_dropout(redrawing(save, restore))
    assert report.verdict == verdict, report
    assert verdict != "unknown" or "torch.cuda.set_rng_state" in str(report)


@pytest.mark.parametrize("name", ["manual_seed", "manual_seed_all"])
def test_seeding_cudas_generator(name):
    def production(x):
        getattr(torch.cuda, name)(0)
        return dropout(x)

    assert against_dropout(production).verdict == "different"


@pytest.mark.parametrize(("devices", "verdict"), [(None, "equivalent"), ([0], "equivalent"), ([], "unknown")])
def test_forking(devices, verdict):
    def production(x):
        with torch.random.fork_rng(devices):
            torch.rand_like(x)
        return dropout(x)

    assert against_dropout(production).verdict == verdict


def test_a_checkpoint_restores_the_right_generator():
    assert against_dropout(lambda x: checkpoint(dropout, x, use_reentrant=False)).verdict == "equivalent"


@pytest.mark.parametrize(("seed", "verdict"), [(1, "equivalent"), (2, "different")])
def test_a_generator_of_the_programs_own(seed, verdict):
    def noisy(seed):
        def program(x):
            generator = torch.Generator(device="cuda").manual_seed(seed)
            assert isinstance(generator, torch.Generator) and generator.device.type == "cuda"
            return x + torch.randn(8, generator=generator, device="cuda")

        return program

    assert structeq.compare(noisy(1), noisy(seed), [torch.randn(8)]).verdict == verdict
    assert type(torch.Generator()) is torch.Generator
