"""Inputs to try: the examples first, then inputs aimed at what the examples tend to miss."""

from __future__ import annotations

import math
import random
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import torch

from structeq.diagnose.refute.packings import Lengths, repacked, rises
from structeq.ir.evaluate import constant_value
from structeq.ir.graph import Node, Variable, digest_of, op_names
from structeq.ir.precision import widened
from structeq.programs.pins import Pinned
from structeq.runtime import private

_SCALES = (1e-3, 8.0, 1e-7, 100.0, 0.05, 1e5, 1e-12, 1e3)
_WRAPPING_POINTS = (200, 300, 40_000, 70_000, 2**24 + 1, 2**31 + 5, -200, -40_000)
_THRESHOLD_OPS = op_names("""
    gt ge lt le eq ne clamp clamp_min clamp_max hardtanh hardtanh_backward threshold threshold_backward softplus
    softplus_backward huber_loss huber_loss_backward smooth_l1_loss smooth_l1_loss_backward hardshrink softshrink
    nll_loss_forward nll_loss2d_forward embedding embedding_dense_backward scalar_tensor full full_like
""")


def thresholds_in(nodes: Iterable[Node]) -> list[float]:
    """The numbers that the graphs compare against."""
    found: dict[float, None] = {}
    for node in nodes:
        if node.name in _THRESHOLD_OPS:
            scalars = (a for a in (*node.args, *node.kwargs.values()) if type(a) in (int, float) and math.isfinite(a))
            found |= dict.fromkeys(scalars)
    return list(found)[:24]


@dataclass(frozen=True)
class Recipe:
    """How to make one input. Each field departs from a plain random one."""

    description: str
    uses_examples: bool = False
    scale: float | None = 1.0  # None: another for each tensor
    keeps_signs: bool = True  # a tensor whose example is positive, or a probability, stays so
    shift: float = 0.0
    grid: float = 0.0  # round to multiples of this, which makes zeros and ties
    planted: float | None = None
    density: float = 0.25  # of planted elements
    for_floats: bool = True  # whether the planted value goes into float tensors, or else into integer ones
    keeps_integers: bool = False  # as their examples have them, which may be in some order
    share: float = 1.0  # of the tensors that are scaled or planted
    lengths: Lengths | None = None  # of packed sequences. Other integers are as their examples have them
    has_rows_alike: bool = False  # so that a router sends all tokens one way


RANDOM = Recipe("random values")
EXAMPLES = Recipe("the example inputs", uses_examples=True)
GRID = Recipe("small whole numbers, with zeros and ties", grid=1.0)
POLES = (
    Recipe("some elements equal to 0", planted=0.0),
    Recipe("zeros throughout", planted=0.0, density=1.0),
    Recipe("integers and masks of zeros", planted=0, density=1.0, for_floats=False),
    *[Recipe("zeros throughout some tensors", planted=0.0, density=1.0, share=0.5)] * 2,
)


ROUTINGS = (
    Recipe("rows that are nearly alike", has_rows_alike=True),
    Recipe("other lengths of the sequences", lengths="other"),
    Recipe("a sequence of length 1", lengths="one short"),
    Recipe("sequences that end early", lengths="with slack"),
)


def recipes(thresholds: Sequence[float]) -> Iterator[Recipe]:
    yield RANDOM
    yield EXAMPLES
    yield Recipe("random values of both signs", keeps_signs=False)
    yield GRID
    yield from ROUTINGS
    yield Recipe("an empty sequence", lengths="one empty")
    integers = dict.fromkeys([0, *(int(t) for t in thresholds if t == int(t)), 1, -1])
    for number in integers:
        yield Recipe(f"some integers equal to {number}", planted=number, for_floats=False)
    for scale in _SCALES:
        yield Recipe(f"random values near {scale:g}", scale=scale)
    numbers = dict.fromkeys([0.0, *(sign * float(t) for t in thresholds for sign in (1, -1))])
    for value in numbers:
        yield Recipe(f"some elements equal to {value:g}", planted=value)
    for number in (*_WRAPPING_POINTS, *(number + step for number in integers for step in (1, -1))):
        yield Recipe(f"some integers equal to {number}", planted=number, for_floats=False)
    chance = random.Random(0)
    while True:
        signs, share, density = chance.random() < 0.6, chance.choice((0.3, 0.6, 1.0)), chance.choice((0.1, 0.5, 1.0))
        yield Recipe("random values, each tensor at its own scale", scale=None, keeps_signs=signs)
        yield Recipe(
            "multiples of a small step, with zeros and ties",
            grid=chance.choice((0.25, 0.5, 1.0, 2.0)),
            keeps_signs=signs,
        )
        value = chance.choice(list(numbers))
        yield Recipe(f"some elements equal to {value:g}", planted=value, density=density, share=share)
        number = chance.choice([*integers, chance.choice(_WRAPPING_POINTS)])
        yield Recipe(f"some integers equal to {number}", planted=number, density=density, share=share, for_floats=False)
        scale = chance.choice((*_SCALES, *(3 * abs(t) for t in thresholds if 1e-20 < abs(t) < 1e20)))
        yield Recipe(f"some tensors near {scale:g}", scale=scale, share=share, keeps_signs=signs)
        yield chance.choice(ROUTINGS)
        shift = chance.choice((-30.0, -3.0, 3.0, 30.0))
        yield Recipe(f"some tensors centred on {shift:g}", shift=shift, share=share)


def apt_for(variables: Iterable[Variable], candidates: Iterable[Recipe]) -> Iterator[Recipe]:
    """Without integers, a recipe for them would give one more plain random input."""
    has_integers = any(not (v.meta.dtype.is_floating_point or v.meta.dtype.is_complex) for v in variables)
    return (recipe for recipe in candidates if has_integers or (recipe.for_floats and not recipe.lengths))


class Examples(dict[Variable, torch.Tensor | None]):
    """The user's example values, computed when first needed."""

    def __missing__(self, variable: Variable) -> torch.Tensor | None:
        try:
            value = None if variable.example is None else constant_value(variable.example)
        except Exception:  # on the meta device, say
            value = None
        self[variable] = value if value is None or value.is_complex() else value.to(widened(value.dtype))
        return self[variable]


@dataclass
class Sample(dict[Variable, torch.Tensor]):
    """Values for the variables, in float64 but representable in their own dtypes, made when first asked for."""

    recipe: Recipe
    seed: int
    examples: Examples = field(repr=False)
    jitter: float = 0.0

    def __missing__(self, variable: Variable) -> torch.Tensor:
        if isinstance(variable, Pinned):
            with private.outside_modes():
                return self.setdefault(variable, variable.value().to(widened(variable.meta.dtype)).contiguous())
        chance = random.Random(digest_of(self.seed, variable.name))
        generator = torch.Generator().manual_seed(chance.getrandbits(62))
        with private.outside_modes():
            dtype, example = variable.meta.dtype, self.examples[variable]
            if self.recipe.uses_examples and example is not None and not bool((example != example).any()):
                value = example
            elif dtype.is_floating_point or dtype.is_complex:
                value = self._floats(variable, example, chance, generator)
            else:
                value = self._integers(variable, example, chance, generator)
            if self.jitter and value.dtype == torch.float64:
                wobble = torch.randn(value.shape, dtype=value.dtype, generator=generator)
                value = value + self.jitter * wobble * (value.abs().nan_to_num(posinf=0) + (value == 0))
            low, high = variable.bounds
            if not dtype.is_floating_point:
                low, high = (None if low is None else math.ceil(low)), (None if high is None else math.floor(high))
            if (low, high) != (None, None) and dtype != torch.bool:
                value = value.clamp(low, high)
            distinct = tuple(slice(None) if stride else slice(1) for stride in variable.meta.strides)
            self[variable] = value[distinct].expand(value.shape).contiguous()
        return self[variable]

    def _floats(
        self, variable: Variable, example: torch.Tensor | None, chance: random.Random, generator: torch.Generator
    ) -> torch.Tensor:
        recipe, meta = self.recipe, variable.meta
        dtype = widened(meta.dtype) if meta.dtype.is_complex else torch.float64
        value = torch.randn(meta.shape, dtype=dtype, generator=generator)
        if meta.dtype.is_complex:
            return value
        is_chosen = chance.random() < recipe.share and variable.kind != "cotangent"
        scale = chance.choice((1.0, 1.0, *_SCALES[:6])) if recipe.scale is None else recipe.scale
        if example is not None:
            finite = example.double()
        elif value.dim():
            finite = value[:0]
        else:
            finite = value
        finite = finite[finite.isfinite()]
        is_positive = variable.bounds[0] == 0 or (recipe.keeps_signs and example is not None and _is_positive(finite))
        if is_positive:
            is_probability = finite.numel() > 0 and float(finite.max()) <= 1
            value = torch.rand(meta.shape, dtype=dtype, generator=generator) if is_probability else value.abs()
        elif variable.kind == "parameter" and len(meta.shape) > 1 and not recipe.grid:
            value = value / math.sqrt(max(meta.numel // max(meta.shape[0], 1), 1))  # keeps deep models unsaturated
        if recipe.has_rows_alike and variable.kind == "input" and value.dim() > 1 and value.numel():
            value = value.reshape(-1, meta.shape[-1])[0] + value / 100
        if is_chosen:
            value = value * scale + recipe.shift
        if recipe.grid:
            value = (value / recipe.grid).round() * recipe.grid + 0.0
        limit = torch.finfo(meta.dtype).max
        value = value.clamp(-limit, limit).to(meta.dtype).double()
        if recipe.planted is not None and recipe.for_floats and is_chosen and abs(recipe.planted) <= limit:
            value[torch.rand(meta.shape, generator=generator) < recipe.density] = recipe.planted
        if variable.infinities and example is not None and chance.random() < 0.7:
            value = torch.where(example.isinf(), example, value * chance.choice((0, 1)))
        return value.to(widened(meta.dtype))

    def _integers(
        self, variable: Variable, example: torch.Tensor | None, chance: random.Random, generator: torch.Generator
    ) -> torch.Tensor:
        recipe, meta = self.recipe, variable.meta
        mask = torch.rand(meta.shape, generator=generator)
        if recipe.keeps_integers and example is not None:
            return example
        if recipe.lengths and example is not None:
            return repacked(example, recipe.lengths, chance)
        if recipe.has_rows_alike and example is not None:
            return example if rises(example) or not example.dim() else example[:1].expand(meta.shape)
        if meta.dtype == torch.bool:
            value = mask < chance.choice((0.5, 0.5, 0.15, 0.85))
            if recipe.planted is not None and not recipe.for_floats and value.dim() and value.numel():
                value[0] = bool(recipe.planted)
            return value
        if example is None or not example.numel():
            return torch.randint(4, meta.shape, generator=generator, dtype=meta.dtype)
        style = chance.choice(("kept", "drawn", "drawn", "spread")) if self.seed else "drawn"
        value = example.reshape(-1)[torch.randint(example.numel(), meta.shape, generator=generator)].clone()
        if style == "kept":
            value = example.clone()
        elif style == "spread":
            value = torch.randint(int(example.max().clamp(min=1)) + 1, meta.shape, generator=generator).to(meta.dtype)
        limits = torch.iinfo(meta.dtype)
        if recipe.planted is not None and not recipe.for_floats and chance.random() < recipe.share:
            value[(mask < recipe.density) | (mask == mask.min())] = min(
                max(int(recipe.planted), limits.min), limits.max
            )
        return value


def _is_positive(example: torch.Tensor) -> bool:
    """A constant example, such as a bias of zeros, says nothing about signs, unless it is a variance of ones."""
    return example.numel() > 0 and bool((example >= 0).all()) and bool((example > 0).any())
