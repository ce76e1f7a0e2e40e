"""ATen's ops as CUDA has them, where the CPU lacks them or gives other dtypes, written in ops that the CPU has.

The parameters have the names of the ops' schemas.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.backends import cuda as switches
from torch.nn.attention import SDPBackend, sdpa_kernel

from structeq.errors import CaptureError
from structeq.gpu import host_tensors
from structeq.ir.portable import PORTABLE
from structeq.runtime import private

aten = torch.ops.aten

_HALVES = (torch.float16, torch.bfloat16)
_LOGSUMEXP_ALIGNMENT = 32  # of the memory-efficient kernel's rows

_VERSIONS: dict[str, Callable[..., Any]] = {}


def version_of(function: Any) -> Callable[..., Any] | None:
    """It takes the function and then its arguments. A `torch.ops` overload is named as in `mm.default`."""
    name, _, overload = getattr(function, "__name__", "").partition(".")
    is_torchs = all(op.namespace == "aten" for op in private.overloads_of(function))
    return _VERSIONS.get(name) if name in _VERSIONS and is_torchs and not overload.endswith("out") else None


def _on_cuda(*names: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(version: Callable[..., Any]) -> Callable[..., Any]:
        _VERSIONS.update(dict.fromkeys(names, version))
        return version

    return register


def _widened(value: Any) -> Any:
    return value.float() if isinstance(value, Tensor) and value.dtype in _HALVES else value


# Statistics are float32, whatever the input is.


def _check_alike(input: Tensor, *parameters: Tensor | None) -> None:
    for parameter in parameters:
        if parameter is not None and parameter.dtype != input.dtype:
            raise RuntimeError(f"expected scalar type {input.dtype} but found {parameter.dtype}")


@_on_cuda("native_layer_norm")
def _layer_norm(
    op: Any, input: Tensor, normalized_shape: Sequence[int], weight: Tensor | None, bias: Tensor | None, eps: float
) -> Any:
    _check_alike(input, weight, bias)
    output, mean, rstd = op(_widened(input), normalized_shape, _widened(weight), _widened(bias), eps)
    return output.to(input.dtype), mean, rstd


@_on_cuda("native_layer_norm_backward")
def _layer_norm_backward(op: Any, grad_out: Tensor, input: Tensor, *args: Any, **kwargs: Any) -> Any:
    args, kwargs = private.tree_map(_widened, ((grad_out, input, *args), kwargs))
    return tuple(None if gradient is None else gradient.to(input.dtype) for gradient in op(*args, **kwargs))


@_on_cuda("native_batch_norm")
def _batch_norm(op: Any, *args: Any, **kwargs: Any) -> Any:
    output, mean, rstd = op(*args, **kwargs)
    return output, _widened(mean), _widened(rstd)


# Results that are wider than the operands.


@_on_cuda("_softmax", "_log_softmax")
def _softmax(op: Any, input: Tensor, dim: int, half_to_float: bool) -> Any:
    if half_to_float and input.dtype != torch.float16:
        raise RuntimeError("conversion is supported for Half type only")
    return op(input.float() if half_to_float else input, dim, False)


@_on_cuda("mm", "bmm", "addmm", "baddbmm")
def _product(op: Any, *args: Any, **kwargs: Any) -> Any:
    tensors = [argument for argument in args if not isinstance(argument, torch.dtype)]
    dtype = next((argument for argument in args if isinstance(argument, torch.dtype)), kwargs.get("out_dtype"))
    if dtype is None or "out" in kwargs or len(tensors) < 2:
        return op(*args, **kwargs)
    _check_alike(*tensors[-2:])
    if dtype not in (tensors[-1].dtype, _widened(tensors[-1]).dtype):
        raise RuntimeError("out_dtype must be the same as input dtype or fp32 for fp16/bf16 inputs")
    options = {name: value for name, value in kwargs.items() if name != "out_dtype"}
    return getattr(torch, op.__name__.partition(".")[0])(*(tensor.to(dtype) for tensor in tensors), **options)


@_on_cuda("histc")
def _histogram(op: Any, input: Tensor, *args: Any, **kwargs: Any) -> Any:
    """CUDA's takes integers too. Only a real run needs help with that."""
    return (PORTABLE[aten.histc.default] if type(input) is Tensor else op)(input, *args, **kwargs)


# Attention.


@_on_cuda("scaled_dot_product_attention")
def _attention(op: Any, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Any:
    """All backends compute one function, but for dropout. Whether an allowed one takes the call is partly listed."""
    options = dict(zip(("attn_mask", "dropout_p"), args)) | kwargs
    is_half = query.dtype in _HALVES or torch.is_autocast_enabled("cuda")
    is_fused = (
        (switches.flash_sdp_enabled() and is_half and options.get("attn_mask") is None)
        or (switches.cudnn_sdp_enabled() and is_half)
        or (switches.mem_efficient_sdp_enabled() and query.dtype != torch.float64)
    ) and query.dim() == 4
    if not is_fused and not switches.math_sdp_enabled():
        raise RuntimeError("No available kernel. Aborting execution.")
    if on_the_host := host_tensors.current():
        if not switches.math_sdp_enabled():
            on_the_host.need("one of the fused attention kernels that are allowed takes these dtypes and sizes")
        if is_fused and options.get("dropout_p"):
            on_the_host.need("a fused attention kernel draws the mask that F.dropout would, which on a GPU it does not")
    if is_fused and hasattr(query, "__tensor_flatten__"):  # a subclass sees the kernel, as context parallelism needs
        return _by_a_fused_kernel(query, key, value, *args, **kwargs)
    if switches.math_sdp_enabled():
        return op(query, key, value, *args, **kwargs)
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]):
        return op(query, key, value, *args, **kwargs)


def _by_a_fused_kernel(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    if attn_mask is not None or dropout_p or torch.is_autocast_enabled("cuda"):
        raise CaptureError("attention on a tensor subclass has a mask, dropout or autocast")
    if query.shape[1] != key.shape[1] and not enable_gqa:
        raise RuntimeError("the queries and the keys have other numbers of heads, and enable_gqa is off")
    if query.dtype in _HALVES and switches.flash_sdp_enabled() and (not is_causal or query.shape[2] == key.shape[2]):
        return aten._scaled_dot_product_flash_attention(query, key, value, 0.0, is_causal, scale=scale)[0]
    return aten._scaled_dot_product_efficient_attention(query, key, value, None, True, 0.0, is_causal, scale=scale)[0]


class _Call:
    """The arguments of one of the fused attention ops, or of its backward."""

    def __init__(self, op: Any, args: Any, kwargs: dict[str, Any]) -> None:
        self.name = op.__name__.partition(".")[0]
        parameters = private.schema(getattr(aten, self.name).default).arguments
        given = self.given = dict(zip((parameter.name for parameter in parameters), args)) | kwargs
        self.query, self.key, self.value = given["query"], given["key"], given["value"]
        self.scale = 1 / math.sqrt(self.query.shape[-1]) if given.get("scale") is None else given["scale"]
        _check_alike(self.query, self.key, self.value)
        if self.query.dtype not in (*_HALVES, *[torch.float32] * ("efficient" in self.name)):
            raise RuntimeError(f"{self.name} does not take {self.query.dtype}")
        if given.get("dropout_p") or given.get("return_debug_mask") or given.get("cum_seq_q") is not None:
            raise CaptureError(f"{self.name} is called with dropout, a debug mask or packed sequences")
        if (bias := given.get("attn_bias")) is not None and bias.dtype != self.query.dtype:
            raise CaptureError(f"{self.name} is called with a bias of {bias.dtype}", fix="give it the query's dtype")
        has_gradients = torch.is_grad_enabled() and any(t.requires_grad for t in (self.query, self.key, self.value))
        if has_gradients and not given.get("compute_log_sumexp", True):
            raise CaptureError(f"the backward of {self.name} needs the logsumexp", fix="pass compute_log_sumexp=True")
        if on_the_host := host_tensors.current():
            on_the_host.need(f"{self.name} takes these sizes and strides")

    def for_each_query_head(self, tensor: Tensor) -> Tensor:
        return tensor.float().repeat_interleave(self.query.shape[1] // tensor.shape[1], 1)

    def scores(self) -> Tensor:
        scores: Tensor = self.query.float() @ self.for_each_query_head(self.key).mT * self.scale
        if (bias := self.given.get("attn_bias")) is not None:
            scores = scores + bias
        if self.given.get("is_causal"):
            rows, columns = scores.shape[-2:]
            diagonal = columns - rows if "flash" in self.name else 0  # its last query sees every key
            if diagonal < 0:
                raise CaptureError(f"{self.name} is causal, and has more queries than keys")
            scores = scores.masked_fill(torch.ones(rows, columns, dtype=torch.bool).triu(diagonal + 1), -math.inf)
        return scores


def _as_cuda_lays_it_out(heads: Tensor, dtype: torch.dtype) -> Tensor:
    """The fused kernels write [batch, sequence, head, width]."""
    return heads.to(dtype).transpose(1, 2).contiguous().transpose(1, 2)


@_on_cuda(*(f"_scaled_dot_product_{backend}_attention" for backend in ("flash", "efficient", "cudnn")))
def _fused_attention(op: Any, *args: Any, **kwargs: Any) -> Any:
    call = _Call(op, args, kwargs)
    with private.without_cuda_autocast():
        scores, lengths = call.scores(), (call.query.shape[2], call.key.shape[2])
        output = aten._safe_softmax(scores, -1) @ call.for_each_query_head(call.value)
        logsumexp = scores.detach().logsumexp(-1)
    if "efficient" in call.name:
        output = _as_cuda_lays_it_out(output, call.query.dtype)
    else:
        output = torch.empty_like(call.query).copy_(output) if output.shape == call.query.shape else output
    output, unused = output.to(call.query.dtype), torch.empty((), dtype=torch.int64)
    if not call.given.get("compute_log_sumexp", True):
        logsumexp = logsumexp[..., :0]
    if "efficient" in call.name:
        padding = logsumexp.new_full((*logsumexp.shape[:2], -logsumexp.shape[2] % _LOGSUMEXP_ALIGNMENT), math.inf)
        return output, torch.cat([logsumexp, padding], -1), unused, unused.clone()
    logsumexp = logsumexp[..., None] if "cudnn" in call.name else logsumexp
    return output, logsumexp, None, None, *lengths, unused, unused.clone(), call.query.new_empty(0)


@_on_cuda(*(f"_scaled_dot_product_{backend}_attention_backward" for backend in ("flash", "efficient", "cudnn")))
def _fused_attention_backward(op: Any, *args: Any, **kwargs: Any) -> Any:
    """Like the kernels, it takes the saved output and logsumexp on trust."""
    call = _Call(op, args, kwargs)
    given, query, key = call.given, call.query, call.key
    with private.without_cuda_autocast():
        grad = given["grad_out_" if "efficient" in call.name else "grad_out"].float()
        weights = (call.scores() - given["logsumexp"].flatten(2)[..., : query.shape[2], None]).exp()
        grad_weights = grad @ call.for_each_query_head(call.value).mT
        grad_scores = weights * (grad_weights - (grad * given["out"]).sum(-1, keepdim=True))
        grad_query = grad_scores @ call.for_each_query_head(key) * call.scale
        shared = [grad_scores.mT @ query.float() * call.scale, weights.mT @ grad]
        gradients = [grad_query, *(part.unflatten(1, (key.shape[1], -1)).sum(2) for part in shared)]
    results = tuple(_as_cuda_lays_it_out(gradient, query.dtype) for gradient in gradients)
    if "efficient" not in call.name:
        return results
    return *results, grad_scores.to(query.dtype) if given["grad_input_mask"][3] else None
