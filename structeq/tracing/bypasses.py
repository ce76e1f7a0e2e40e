"""The ways in which a program reaches tensor data, or torch's compilers, without the dispatcher."""

from __future__ import annotations

import functools
import math
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch

from structeq.gpu import streams
from structeq.programs import traced_number
from structeq.programs.traced_number import MATH_FUNCTIONS, Scalar
from structeq.runtime import private
from structeq.runtime.patching import patched
from structeq.runtime.source import is_installed, is_users
from structeq.tracing.addresses import Address
from structeq.tracing.conditions import checked_one_hot
from structeq.tracing.recorder import Recorder
from structeq.tracing.symbolic import Symbolic, escaped_value

_MAX_LISTED = 256  # elements that `tolist` turns into numbers that depend on data
_TORCHS_ONE_HOT = torch.nn.functional.one_hot
_ONE_HOT = checked_one_hot(_TORCHS_ONE_HOT)
_MAX_LITERAL = 8
_MAX_INITIALISED = 1 << 20
_MATH = dict(vars(math))


@contextmanager
def bypasses_closed(recorder: Recorder) -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(patched(torch.Tensor, **_tensor_methods(recorder)))
        stack.enter_context(patched(torch, tensor=_tensor_from_numbers(recorder, torch.tensor)))
        stack.enter_context(patched(traced_number, sized=[lambda tensor: recorder.shapes.integer_in(tensor)]))
        stack.enter_context(patched(math, **MATH_FUNCTIONS))
        stack.enter_context(patched(torch.nn.init, _no_grad_trunc_normal_=_truncated_normal()))
        stack.enter_context(patched(torch.nn.modules.batchnorm, float=torch.Tensor.item))
        stack.enter_context(patched(torch.nn.functional, batch_norm=_cumulative_batch_norm(), one_hot=_one_hot()))
        yield


def stand_ins() -> dict[Any, Any]:
    """Capture's versions of the functions that a file may have imported by name."""
    return {_MATH[name]: function for name, function in MATH_FUNCTIONS.items()} | {_TORCHS_ONE_HOT: _ONE_HOT}


def libraries_told_of_tracing() -> AbstractContextManager[None]:
    """Libraries such as transformers skip work when a mask hides nothing, unless they are being traced."""

    def is_compiling() -> bool:
        return is_users(file := sys._getframe(1).f_code.co_filename) and is_installed(file)

    return patched(torch.compiler, is_compiling=is_compiling)


def _tensor_methods(recorder: Recorder) -> dict[str, Any]:
    base = vars(torch.Tensor.__base__)

    def is_watched() -> bool:
        return recorder in private.active_modes()

    def watched(name: str, method: Any) -> Any:
        def either(self: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
            if name != "data_ptr":
                streams.current().synchronize()
            return method(self, *args, **kwargs) if is_watched() else base[name](escaped_value(self), *args, **kwargs)

        return either

    def tolist(self: torch.Tensor) -> Any:
        if recorder.read(self).varies and self.numel() <= _MAX_LISTED and not self.is_complex():
            return [tolist(row) for row in self] if self.dim() else Scalar(self)
        value = recorder.value_of(self, "Tensor.tolist()")
        with private.outside_modes():
            return value.tolist()

    def item(self: torch.Tensor) -> Any:
        if self.dtype == torch.bool and self.numel() == 1:
            return truth(self)  # a real bool, for the sake of `is True`
        return tolist(self.reshape(())) if self.numel() == 1 else base["item"](self)

    def numpy(self: torch.Tensor, *, force: bool = False) -> Any:
        value = recorder.value_of(self, "Tensor.numpy()")
        with private.outside_modes():
            array = value.numpy(force=True)
        array.flags.writeable = False  # a write to this copy would be lost
        return array

    def data_ptr(self: torch.Tensor) -> Any:
        outlasts_calls = type(self) is not Symbolic or self.real_type is torch.nn.Parameter
        return recorder.addresses.of(self, recorder.window(self), outlasts_calls) if self.numel() else 0

    def truth(self: torch.Tensor) -> bool:
        return bool(base["__bool__"](self if self.dtype == torch.bool else self != 0))

    def set_data(self: torch.Tensor, source: torch.Tensor) -> None:
        (recorder.rebind if is_watched() else private.set_data)(self, source)

    def stride(self: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        if type(self) is Symbolic and is_users(sys._getframe(1).f_code.co_filename):
            recorder.usage.strides_asked_of.add(self.window.memory)
        return base["stride"](self, *args, **kwargs)

    def untyped_storage(self: torch.Tensor) -> Any:
        storage = base["untyped_storage"](self)
        return recorder.storages.of(self, storage) if type(self) is Symbolic else storage

    methods = {"tolist": tolist, "item": item, "numpy": numpy, "data_ptr": data_ptr, "__bool__": truth}
    return {name: watched(name, method) for name, method in methods.items()} | {
        "data": property(base["data"].__get__, set_data),
        "stride": stride,
        "untyped_storage": untyped_storage,
    }


def _tensor_from_numbers(recorder: Recorder, original: Any) -> Any:
    """`torch.tensor` rounds before the dispatcher sees it. Keep the numbers as written, and the rounding as a cast."""

    def tensor(data: Any, *, dtype: Any = None, requires_grad: bool = False, **options: Any) -> Any:
        data = _with_addresses_as_numbers(data) if recorder.addresses.were_taken else data
        leaves = private.tree_leaves(data) if type(data) in (list, tuple) and len(data) <= _MAX_LISTED else [data]
        if recorder not in private.active_modes() or not leaves:
            return original(data, dtype=dtype, requires_grad=requires_grad, **options)
        if any(isinstance(leaf, Scalar | Symbolic) for leaf in leaves):
            if type(data) in (list, tuple):
                made = torch.stack([tensor(row, dtype=dtype) for row in data])
            else:
                made = (data.tensor if isinstance(data, Scalar) else data).detach().clone()
                if isinstance(data, Scalar) and made.is_floating_point():
                    made = made.to(dtype or torch.get_default_dtype())
            return made.to(dtype or made.dtype).requires_grad_(requires_grad)
        made = original(data, dtype=dtype, **options)
        is_rounded = made.dtype in (torch.float32, torch.float16, torch.bfloat16) and made.numel() <= _MAX_LITERAL
        if is_rounded and all(type(leaf) in (int, float) for leaf in leaves):
            made = original(data, dtype=torch.float64).to(made.dtype)
        return made.requires_grad_(requires_grad)

    return tensor


def _with_addresses_as_numbers(data: Any) -> Any:
    return private.tree_map(lambda leaf: leaf.as_number() if type(leaf) is Address else leaf, data)


def _one_hot() -> Any:
    """A program's own replacement stays in force."""
    return _ONE_HOT if torch.nn.functional.one_hot is _TORCHS_ONE_HOT else torch.nn.functional.one_hot


def _cumulative_batch_norm() -> Any:
    """With `momentum=None`, a module's momentum is one over its count of batches, which is a variable."""
    original = torch.nn.functional.batch_norm

    @functools.wraps(original)
    def batch_norm(*args: Any, **kwargs: Any) -> Any:
        if len(args) != 8 or not isinstance(args[6], Scalar):
            return original(*args, **kwargs)
        x, mean, variance, weight, bias, training, momentum, eps = args
        batch_mean, batch_variance = torch.zeros_like(mean), torch.zeros_like(variance)
        result = original(x, batch_mean, batch_variance, weight, bias, training, 1.0, eps)
        mean.add_((batch_mean - mean) * momentum)
        variance.add_((batch_variance - variance) * momentum)
        return result

    return batch_norm


def _truncated_normal() -> Any:
    """Its rejection loop looks at the data, which would allocate a large weight. A weight's value is a variable."""
    original = torch.nn.init._no_grad_trunc_normal_

    def initialise(tensor: Any, mean: float, std: float, a: float, b: float, generator: Any = None) -> Any:
        if not isinstance(tensor, Symbolic) or tensor.numel() <= _MAX_INITIALISED:
            return original(tensor, mean, std, a, b, generator)
        with torch.no_grad():
            return tensor.normal_(mean, std, generator=generator).clamp_(a, b)

    return initialise
