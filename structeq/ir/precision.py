"""Running anything in float64, optionally disturbed by as much as rounding could disturb it."""

from __future__ import annotations

import functools
import random
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from structeq.ir.evaluate import UNINITIALISED, poison_
from structeq.ir.graph import op_names
from structeq.ir.portable import PORTABLE
from structeq.ir.primitives import FUNCTIONS, PRIMITIVES, TRUNCATIONS, Hazard, Result, prone_to
from structeq.runtime import private
from structeq.runtime.bounds_checks import GUARDS
from structeq.runtime.limits import count_op

aten = torch.ops.aten

_NARROW = (torch.float16, torch.bfloat16, torch.float32)
_WIDE = (torch.float64, torch.complex128)
CONSTANT_SLACK = 2 * 2.0**-23
RESULT_SLACK = 2.0**-42

# These move or choose elements, so they round nothing, and their scalars are thresholds.
_SELECTING = op_names("""
    gt ge lt le eq ne clamp clamp_min clamp_max maximum minimum max min amax amin aminmax relu hardtanh threshold
    hardtanh_backward threshold_backward sgn where masked_fill clone copy
    _to_copy cat stack gather index index_select embedding topk sort constant_pad_nd flip roll repeat tril triu
    zeros ones zeros_like ones_like new_zeros new_ones zero arange as_strided_scatter slice_backward select_backward
    max_pool2d_with_indices max_pool3d_with_indices lift_fresh _unsafe_view scatter index_put nan_to_num full
    full_like new_full fill scalar_tensor bernoulli median kthvalue cummax cummin eye
""")
_SELECTING |= {name for name in FUNCTIONS if PRIMITIVES[name].result is not Result.ROUNDED}
# Of those, these put their scalars into the result.
_FILLING = op_names("""
    full full_like new_full fill scalar_tensor masked_fill constant_pad_nd clamp clamp_min clamp_max hardtanh nan_to_num
""")
_EXACT_ON_A_GRID = frozenset(
    ["add", "sub", "rsub", "mul", "div", "mm", "bmm", "addmm", "sum", "mean", "pow", "dot", "convolution", "addcmul"]
)
_SUMMING = op_names("""
    sum mean cumsum _softmax_backward_data _log_softmax_backward_data native_layer_norm_backward
    native_group_norm_backward native_batch_norm_backward _scaled_dot_product_flash_attention_for_cpu_backward
    _fft_c2r
""")
_COMPARING = op_names("gt ge lt le eq ne")
_JUMPING = _COMPARING | op_names("sign sgn floor ceil trunc")  # at 0, or at every whole number
_SATURATING = prone_to(Hazard.SATURATES) | op_names("_softmax")
_GROWING = prone_to(Hazard.OVERFLOWS) | op_names("softplus mul pow mm bmm sum addmm prod")
_VANISHING = prone_to(Hazard.UNDERFLOWS) | op_names("_softmax softplus")


@functools.cache
def saturates(dtype: torch.dtype) -> bool:
    """Whether a cast to this float type gives its largest finite number for any larger one. Releases differ in that."""
    with private.outside_modes():
        beyond = torch.tensor([1e30, torch.inf], dtype=torch.float32, device="cpu").to(dtype).float()
        return bool((beyond == torch.finfo(dtype).max).all())


def widened(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype in _NARROW else torch.complex128 if dtype == torch.complex64 else dtype


@dataclass
class Noise:
    """Nudges constants within their tolerance, and results by a thousand times their rounding error."""

    seed: int
    result_slack: float = RESULT_SLACK
    spares_exact_results: bool = False  # for inputs on a coarse grid, whose sums and products do not round

    def factor(self, key: object, slack: float) -> float:
        chance = random.Random(f"{self.seed} {key}")
        return 1 + slack * chance.choice((-1, 1)) * chance.uniform(0.5, 1)

    def constant(self, value: float) -> float:
        return value if (value * 4096) % 1 == 0 or value != value else value * self.factor(abs(value), CONSTANT_SLACK)

    def tensor(
        self, value: torch.Tensor, slack: float, spare_exact: bool, terms: torch.Tensor | None = None
    ) -> torch.Tensor:
        """A sum is nudged in proportion to its `terms`. The nudge depends on magnitudes alone, so ties stay ties."""
        size = value if terms is None else torch.where(value < 0, -terms, terms)
        bits = (size.abs() + value.abs()).contiguous().view(torch.int64)  # or those of `a + b - a` would cancel
        mixed = (bits ^ (bits >> 29)) * (0x5851F42D4C957F2D + 2 * self.seed * 0x1F123BB5)
        nudged = value + size.nan_to_num(0, 0, 0) * slack * ((mixed >> 40).to(torch.float64) / 2**23)
        return torch.where(value.float().double() == value, value, nudged) if spare_exact else nudged

    def unsaturate_(self, value: torch.Tensor, argument: torch.Tensor) -> None:
        """Where a function has rounded to its limit, elements tie that differ over the reals."""
        is_saturated = ((value == 0) | (value.abs() > 1 - 1e-9)) & (argument > -1e30) & (argument != 0)
        chance = torch.rand(value.shape, dtype=value.dtype, generator=torch.Generator().manual_seed(self.seed))
        value.copy_(torch.where(is_saturated, value * (1 - self.result_slack * chance) + 1e-300 * chance, value))


@contextmanager
def default_float64() -> Iterator[None]:
    previous = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        yield
    finally:
        torch.set_default_dtype(previous)


class Unwidened(private.DispatchMode):
    """Dtypes stay, but uninitialised memory holds NaN, and kernels that trust their indices are guarded."""

    def __init__(self, poisons: bool = True) -> None:
        super().__init__()
        self._fill = poison_ if poisons else torch.Tensor.zero_

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        count_op()
        if op.namespace == "aten" and (guard := GUARDS.get(op.overloadpacket.__name__)):
            guard(*args, **(kwargs or {}))
        result = (PORTABLE[op] if op is aten.histc.default else op)(*args, **(kwargs or {}))
        return self._fill(result) if op in UNINITIALISED else result


class Float64(private.DispatchMode):
    """Every float type of 16 bits or more becomes float64, and uninitialised memory holds NaN."""

    def __init__(self, noise: Noise | None = None) -> None:
        super().__init__()
        self.noise = noise
        self.overflowed = self.underflowed = False
        self.margins: list[torch.Tensor] = []  # by how much each comparison, sign and floor came out as it did

    def __enter__(self) -> Float64:
        self._default_dtype = torch.get_default_dtype()
        torch.set_default_dtype(torch.float64)
        super().__enter__()
        return self

    def __exit__(self, *error: Any) -> None:
        torch.set_default_dtype(self._default_dtype)
        super().__exit__(*error)

    @contextmanager
    def undisturbed(self) -> Iterator[None]:
        noise, self.noise = self.noise, None
        try:
            yield
        finally:
            self.noise = noise

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        count_op()
        if op.is_view or op.namespace == "profiler":
            return op(*args, **(kwargs or {}))
        name = op.overloadpacket.__name__
        name = name if name.endswith("__") else name.removesuffix("_")
        nudges = self.noise is not None and name not in _SELECTING
        is_mutable = private.schema(op).is_mutable

        def prepare(value: Any) -> Any:
            if isinstance(value, torch.Tensor):
                return value.to(widened(value.dtype)) if value.dtype in _NARROW and not is_mutable else value
            if type(value) in (list, tuple):
                return type(value)(map(prepare, value))
            if type(value) is float and self.noise and (nudges or name in _FILLING):
                return self.noise.constant(value)
            return widened(value) if isinstance(value, torch.dtype) else value

        args, kwargs = prepare(args), {key: prepare(value) for key, value in (kwargs or {}).items()}
        if op.namespace == "aten" and name in GUARDS:
            GUARDS[name](*args, **kwargs)
        terms = _size_of_terms(name, args) if nudges else None
        if name in _JUMPING and (margin := _margin(name, args)) is not None:
            self.margins.append(margin)
        result = (_scaled_mm if op is aten._scaled_mm.default else PORTABLE.get(op, op))(*args, **kwargs)
        if op in UNINITIALISED:
            return poison_(result)
        if name in _GROWING or name in _VANISHING:
            self._watch_range(name, args, result)
        if nudges and self.noise:
            is_exact = self.noise.spares_exact_results and name in _EXACT_ON_A_GRID
            slack = self.noise.result_slack if op.namespace in ("aten", "prims") else CONSTANT_SLACK
            for value in result if isinstance(result, tuple | list) else (result,):
                if isinstance(value, torch.Tensor) and value.dtype == torch.float64 and 0 not in value.stride():
                    if name in _SATURATING:
                        self.noise.unsaturate_(value, args[0])
                    size = None if terms is None else torch.maximum(terms, value.abs())
                    value.copy_(self.noise.tensor(value, slack, is_exact, size))
        return result

    def _watch_range(self, name: str, args: Any, result: Any) -> None:
        if not isinstance(result, torch.Tensor) or not result.is_floating_point() or result.dtype.itemsize < 2:
            return
        operands = [argument for argument in args if isinstance(argument, torch.Tensor) and argument is not result]
        if name in _GROWING and result.isinf().any():
            is_pole = name == "pow" and any(bool((operand == 0).any()) for operand in operands)
            has_infinity = any(
                bool(torch.as_tensor(a).isinf().any())
                for a in args
                if a is not result and isinstance(a, torch.Tensor | float)
            )
            if name.startswith(("exp", "softplus")) and operands:
                has_infinity = not (result.isinf() & operands[0].isfinite()).any()
            self.overflowed |= not (is_pole or has_infinity)
        if name in _VANISHING:
            vanished = result.abs() < 1e-150
            self.underflowed |= bool((vanished & (operands[0] > -1e30) if operands else vanished).any())


def _margin(name: str, args: Any) -> torch.Tensor | None:
    """How far the argument of a function with jumps is from the nearest."""
    value = args[0] if args else None
    if not isinstance(value, torch.Tensor) or value.dtype != torch.float64:
        return None
    if name in _COMPARING:
        margin: torch.Tensor = value - args[1]
        return margin
    return value - value.round() if name in TRUNCATIONS else value.clone()


def _size_of_terms(name: str, args: Any) -> torch.Tensor | None:
    """For an op that adds, how large its terms are. In `(a + tiny) - a` the error is a share of `a`, not of 0."""
    sizes = [a.abs().nan_to_num(0, 0, 0) for a in args if isinstance(a, torch.Tensor) and a.dtype in _WIDE]
    if not sizes or not all(size.numel() for size in sizes):
        return None
    if name in ("add", "sub", "rsub"):
        return functools.reduce(torch.maximum, sizes)
    if name in ("mm", "bmm", "mv", "dot", "addmm", "baddbmm", "_grouped_mm"):
        return sizes[-1].max() * sizes[-2].max()
    return sizes[0].max() if name in _SUMMING else None


def _scaled_mm(left: Any, right: Any, left_scale: Any, right_scale: Any, bias: Any = None, *rest: Any) -> torch.Tensor:
    product: torch.Tensor = left.double() @ right.double() * left_scale * right_scale
    dtype = rest[1] if len(rest) > 1 and rest[1] is not None else left.dtype
    return (product if bias is None else product + bias).to(dtype)
