"""Arguments that are no tensors and give Triton an address and a dtype, and pointers as conditions."""

import pytest
import torch

import structeq

triton = pytest.importorskip("triton")

import triton.language as tl  # noqa: E402

from structeq.gpu.jitted import kernels_interpreted  # noqa: E402

N = 1000


class Into:
    def __init__(self, tensor, offset=0):
        self.dtype, self.address = tensor.dtype, tensor.data_ptr() + offset * tensor.element_size()

    def data_ptr(self):
        return self.address


@triton.jit
def copy(X, Y, step, count, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(Y + at, tl.load(X + at * step, at < count), at < count)


def copied(source, y, step=1):
    copy[(triton.cdiv(N, 128),)](source, Into(y), step, N, 128)
    return y


def test_the_graph_computes_what_the_kernel_does():
    def flipped(x):
        return copied(Into(x, N - 1), torch.empty_like(x), -1)

    x = torch.randn(N)
    with kernels_interpreted():
        assert torch.equal(flipped(x), x.flip(0))
    assert torch.equal(structeq.capture(flipped, [x])(x)["output"], x.flip(0))


@pytest.mark.parametrize(("offset", "verdict"), [(3, "equivalent"), (2, "different"), (6, "different")])
def test_the_address_says_where_a_kernel_starts(offset, verdict):
    def production(x):
        return copied(Into(x, offset), x.new_empty(N))

    assert structeq.compare(lambda x: x[3:-2].clone(), production, [torch.randn(N + 5)]).verdict == verdict


def test_a_reinterpreted_tensor_gives_its_bits():
    def production(x):
        return copied(triton.reinterpret(x, tl.int32), x.new_empty(N, dtype=torch.int32))

    assert structeq.compare(lambda x: x.view(torch.int32).clone(), production, [torch.randn(N)]).verdict == "equivalent"
    assert structeq.compare(lambda x: x.int(), production, [torch.randn(N)]).verdict != "equivalent"


def test_the_address_of_a_freed_tensor_is_refused():
    with pytest.raises(structeq.StructeqError, match="may have been freed"):
        structeq.capture(lambda x: copied(Into(x * 2), torch.empty_like(x)), [torch.randn(N)])


def test_a_backward_that_ignores_the_strides_behind_an_address_is_refuted():
    class Copy(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, gradient):
            return copied(Into(gradient), gradient.new_empty(N))

    assert structeq.compare(torch.clone, Copy.apply, [torch.randn(N, requires_grad=True)]).verdict == "different"


@triton.jit
def shifted_if_given(X, BIAS, Y):
    at = tl.arange(0, 256)
    y = tl.load(X + at)
    if BIAS:
        y += tl.load(BIAS + at)
    tl.store(Y + at, y)


@pytest.mark.parametrize("is_given", [True, False])
def test_a_pointer_is_true_and_none_is_not(is_given):
    def production(x, bias):
        shifted_if_given[(1,)](x, bias if is_given else None, y := torch.empty_like(x))
        return y

    inputs = [torch.randn(256), torch.randn(256)]
    with kernels_interpreted():
        assert torch.equal(production(*inputs), torch.add(*inputs)) == is_given
    assert structeq.compare(torch.add, production, inputs).verdict == ("equivalent" if is_given else "different")


def test_a_pointer_into_an_empty_tensor_is_not_taken_for_true():
    """Its address is 0, so the kernel adds nothing."""

    def production(x, bias):
        shifted_if_given[(1,)](x, bias[:0], y := torch.empty_like(x))
        return y

    inputs = [torch.randn(256), torch.randn(256)]
    assert inputs[1][:0].data_ptr() == 0
    assert structeq.compare(torch.add, production, inputs).verdict != "equivalent"
