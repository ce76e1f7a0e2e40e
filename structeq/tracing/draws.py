"""Random ops.

A draw's label is a digest of the generator's position and of what is drawn. The position is kept in the real
generator, which is seeded with that label after each draw. So `manual_seed`, `set_rng_state` and `fork_rng` move it
with no patching, and a checkpoint that restores the state draws the same label again.
"""

from __future__ import annotations

from typing import Any

import torch

from structeq.errors import CaptureError
from structeq.gpu.generators import is_really_on_a_gpu
from structeq.ir.evaluate import START
from structeq.ir.graph import Draw, Meta, Node, Position, contiguous_strides, digest_of, map_nodes
from structeq.runtime import private
from structeq.tracing.schemas import with_defaults

_CALL_SEED = 0x5EED_57AC
_OPTIONS = ("generator", "dtype", "layout", "device", "pin_memory", "memory_format")
_TEMPLATED = (
    *("uniform", "normal_functional", "random", "exponential", "cauchy", "log_normal", "geometric"),
    *("rand_like", "randn_like", "randint_like"),
)
_SYNONYMS = {
    "rand": ("uniform", 0.0, 1.0),
    "rand_like": ("uniform", 0.0, 1.0),
    "randn": ("normal_functional", 0.0, 1.0),
    "randn_like": ("normal_functional", 0.0, 1.0),
}


def takes_template(op: private.Op) -> bool:
    """Whether the first argument gives only a shape and a dtype."""
    return op.overloadpacket.__name__ in _TEMPLATED or op is torch.ops.aten.bernoulli.p


def draws_as_needed(node: Node) -> bool:
    """Whether how far it moves the generator depends on its arguments' values."""
    return any(word in node.name for word in ("poisson", "rrelu", "binomial", "gamma", "dirichlet"))


def really_draws(op: private.Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Ops such as fused attention are marked random for the sake of a dropout that may be off."""
    positional, keywords = with_defaults(op, args, kwargs)
    named = dict(zip((parameter.name for parameter in private.schema(op).arguments), positional)) | keywords
    return bool(named.get("dropout_p", True) and named.get("training", True) and named.get("train") is not False)


class Draws:
    def __init__(self) -> None:
        self._labels: dict[str, str] = {}
        self.nodes: list[Node] = []

    def start_call(self) -> None:
        self.nodes = []
        self._move(torch.default_generator, _CALL_SEED, START)

    def draw(self, op: private.Op, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> Draw:
        generator = kwargs.get("generator") or torch.default_generator
        if is_really_on_a_gpu(generator):
            fix = "create the generator inside the compared code, or use the default one"
            raise CaptureError("a generator that lives on a GPU cannot draw for a run on the CPU", fix=fix)
        here = self.position(generator)
        after = digest_of(here.label, _what_is_drawn(op, args, kwargs, result))
        self._move(generator, int(after[:15], 16), after)
        return Draw(op, here.label, after, here.state)

    def position(self, generator: torch.Generator = torch.default_generator) -> Position:
        state, digest = _state_of(generator)
        return Position(self._labels[digest], None) if digest in self._labels else Position(digest, state)

    def _move(self, generator: torch.Generator, seed: int, label: str) -> None:
        generator.manual_seed(seed)
        with private.outside_modes():
            torch.rand((), generator=generator, device="cpu")  # so that seeding it again is a move
        self._labels[_state_of(generator)[1]] = label


def _state_of(generator: torch.Generator) -> tuple[torch.Tensor, str]:
    with private.outside_modes():
        state = generator.get_state()
        return state, digest_of(state.numpy().tobytes())


def _what_is_drawn(op: private.Op, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> tuple[Any, ...]:
    name = op.overloadpacket.__name__
    positional, keywords = with_defaults(op, args, kwargs)
    parameters = [*positional[takes_template(op) :], *(v for key, v in keywords.items() if key not in _OPTIONS)]
    described = _SYNONYMS.get(name) or (name, *map_nodes(parameters, lambda node: node.meta))
    if not isinstance(result, Meta):
        return (*described, result)
    dense = contiguous_strides(result.shape)
    is_contiguous = all(size == 1 or a == b for size, a, b in zip(result.shape, result.strides, dense))
    layout = result.numel if is_contiguous else (result.shape, result.strides)
    return (*described, layout, None if op is torch.ops.aten.bernoulli.p else result.dtype)
