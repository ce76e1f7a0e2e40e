"""CUDA's autocast policy, applied to CPU tensors. The CPU's own policy differs for most ops."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from structeq.ir.graph import op_names
from structeq.runtime import private
from structeq.runtime.patching import patched

# The dispatcher says which ops have a policy. Those that are in none of these sets run in float32.
LOWER_PRECISION = op_names("""
    _convolution conv1d conv2d conv3d conv_tbc conv_transpose1d conv_transpose2d conv_transpose3d convolution
    cudnn_convolution cudnn_convolution_transpose prelu addmm addmv addr matmul einsum mm mv linalg_vecdot linear
    addbmm baddbmm bmm chain_matmul linalg_multi_dot _thnn_fused_lstm_cell _thnn_fused_gru_cell lstm_cell gru_cell
    rnn_tanh_cell rnn_relu_cell _scaled_dot_product_flash_attention scaled_dot_product_attention
""")
FLOAT32_RESULT = op_names("prod softmax log_softmax cumprod cumsum linalg_vector_norm linalg_matrix_norm sum")
WIDEST = op_names("addcdiv addcmul atan2 bilinear cross dot vdot grid_sampler index_put tensordot scatter_add")

Cache = dict[tuple[int, torch.dtype], tuple[torch.Tensor, torch.Tensor]]


@contextmanager
def cuda_autocast() -> Iterator[None]:
    cache: Cache = {}
    clear = torch.clear_autocast_cache

    def clear_both() -> None:
        cache.clear()
        clear()

    with (
        private.cuda_autocast_kernels(functools.partial(_kernel, cache)),
        patched(torch, clear_autocast_cache=clear_both),
    ):
        yield


def _is_eligible(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point() and value.dtype != torch.float64


def _kernel(cache: Cache, op: private.Op) -> Callable[..., Any]:
    name = op.overloadpacket.__name__

    def cast(dtype: torch.dtype, value: Any) -> Any:
        if not _is_eligible(value) or value.dtype == dtype:
            return value
        # A weight is cast once in a region, so the gradients of its uses add up in the narrow type.
        is_weight = value.dtype == torch.float32 and value.requires_grad and value.is_leaf and value._base is None
        if not (is_weight and torch.is_autocast_cache_enabled() and torch.is_grad_enabled()):
            return value.to(dtype)
        if (id(value), dtype) not in cache:
            cache[id(value), dtype] = value, value.to(dtype)
        return cache[id(value), dtype][1]

    def kernel(*args: Any, **kwargs: Any) -> Any:
        if name == "binary_cross_entropy":
            raise RuntimeError("binary_cross_entropy is unsafe to autocast on CUDA: use the version with logits")
        dtype = torch.get_autocast_dtype("cuda")
        with private.without_cuda_autocast():
            if name in FLOAT32_RESULT:
                named = dict(zip((parameter.name for parameter in private.schema(op).arguments), args)) | kwargs
                needs_dtype = _is_eligible(args[0]) and named.get("dtype") is None
                return op(**named | {"dtype": torch.float32}) if needs_dtype else op(*args, **kwargs)
            is_narrow = all(leaf.dtype == dtype for leaf in private.tree_leaves(args) if _is_eligible(leaf))
            if name not in LOWER_PRECISION and not (name in WIDEST and is_narrow):
                dtype = torch.float32
            args, kwargs = private.tree_map(functools.partial(cast, dtype), (args, kwargs))
            return op(*args, **kwargs)

    return kernel
