"""Jitted kernels, run on the CPU as a GPU would run them."""

import inspect
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from structeq.errors import NotReplayable
from structeq.gpu.cuda import Gpu
from structeq.gpu.jitted import kernels_interpreted

triton = pytest.importorskip("triton")
tl = pytest.importorskip("triton.language")
from triton.language.extra.libdevice import tanh  # noqa: E402


@triton.jit
def centred(x, n):
    return x - x.sum(0) / n


@triton.autotune([triton.Config({"BLOCK": 16}), triton.Config({"BLOCK": 32})], key=["n"])
@triton.heuristics({"HALF": lambda arguments: arguments["n"] // 2})
@triton.jit
def norm(X, Y, n, scale, BLOCK: tl.constexpr, HALF: tl.constexpr):
    at = tl.program_id(0) * n + tl.arange(0, BLOCK)
    mask = tl.arange(0, BLOCK) < n and at >= 0
    x = tl.load(X + at, mask, 0.0)
    y = tanh(centred((x * x).to(tl.float32), n)) * scale + max(x, 0.5) + tl.sigmoid(x.to(tl.float32)) + tl.max(x)
    tl.store(Y + at, y, mask)


@triton.jit
def quotients(Y, one, two):
    tl.store(Y, -one // 4)
    tl.store(Y + 1, -two // 4)
    for i in range(1):
        tl.store(Y + 2, (i - 1) // 4 + i.to(tl.int64))


@triton.jit
def product(A, B, C):
    at = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
    tl.store(C + at, tl.dot(tl.load(A + at), tl.load(B + at)))


@triton.jit
def fill(Y, BLOCK: tl.constexpr):
    tl.store(Y + tl.arange(0, BLOCK), 1.0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_a_kernel_computes_what_torch_does_and_leaves_no_trace(dtype):
    owners = [tl, tl.core, tl.math, tl.tensor, tl.dtype, triton.JITFunction]
    before, names = [dict(vars(owner)) for owner in owners], set(globals())
    x, y = torch.randn(3, 10).to(dtype), torch.empty(3, 10, dtype=dtype)
    with Gpu().pretended(), kernels_interpreted():
        norm[(3,)](x, y, 10, 0.3)
    squares, wide = (x * x).float(), x.float()
    top = wide.amax(1, keepdim=True).clamp(min=0)
    expected = (squares - squares.mean(1, keepdim=True)).tanh() * 0.3 + wide.clamp(min=0.5) + wide.sigmoid() + top
    torch.testing.assert_close(y, expected.to(dtype))
    for owner, attributes in zip(owners, before):
        changed = {name for name, value in vars(owner).items() if value is not attributes.get(name)}
        assert not {name for name in changed if not inspect.ismodule(getattr(owner, name))}
    assert set(globals()) == names


REPLAYED_AND_THEN_COMPILED = """
import torch, structeq
from tests import sample_kernels as kernels
from structeq.gpu.jitted import kernels_interpreted

inputs = kernels.inputs_of("column_sums")  # its kernel calls `min`
with kernels_interpreted():
    replayed = kernels.column_sums(*inputs)
torch.testing.assert_close(structeq.capture(kernels.column_sums, inputs)(*inputs)["output"], replayed)
"""


def test_a_kernel_compiles_in_a_process_that_has_interpreted_one_first():
    subprocess.run([sys.executable, "-c", REPLAYED_AND_THEN_COMPILED], cwd=Path(__file__).parents[2], check=True)


def test_only_an_argument_of_one_is_divided_as_python_divides():
    y = torch.full([3], 9)
    with kernels_interpreted():
        quotients[(1,)](y, 1, 2)
    assert y.tolist() == [-1, 0, 0]


def test_a_product_of_bfloat16_accumulates_in_float32():
    a, b, c = torch.randn(16, 16).bfloat16(), torch.randn(16, 16).bfloat16(), torch.empty(16, 16)
    with kernels_interpreted():
        product[(1,)](a, b, c)
    torch.testing.assert_close(c, a.float() @ b.float())


def test_a_stray_store_is_refused_even_if_the_program_catches_that():
    y = torch.zeros(7)
    with pytest.raises(NotReplayable, match="outside the memory"), kernels_interpreted():
        try:
            fill[(1,)](y, 8)
        except Exception:
            y += 2
    assert y.tolist() == [2] * 7


def test_work_is_bounded():
    with pytest.raises(NotReplayable, match="too much work"), kernels_interpreted(steps=100):
        fill[(50,)](torch.zeros(8), 8)
