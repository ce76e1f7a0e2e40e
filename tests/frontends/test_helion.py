"""Helion's kernels are read through the Triton that Helion generates for the pretended GPU."""

import linecache
import os

import pytest
import torch

import structeq

pytest.importorskip("triton")
helion = pytest.importorskip("helion")

import helion.language as hl  # noqa: E402


def blamed_line(report):
    place = report.to_dict()["divergences"][0]["production"]
    assert os.path.samefile(place["file"], __file__)
    return linecache.getline(__file__, place["line"]).strip()


@helion.kernel(config=helion.Config(block_sizes=[16, 16, 16]))
def split_product(a, b, epilogue):
    out = torch.zeros([a.size(0), b.size(1)], dtype=a.dtype, device=a.device)
    for rows, columns, inner in hl.tile([a.size(0), b.size(1), a.size(1)]):
        part = a[rows, inner] @ b[inner, columns]
        if inner.begin == 0:
            part = epilogue(part, columns)
        hl.atomic_add(out, [rows, columns], part)
    return out


def test_a_pinned_kernel_with_a_closure_and_atomics_leaves_nothing_behind(tmp_path, monkeypatch):
    def production(a, b, bias):
        return split_product(a, b, lambda part, columns: part + bias[columns])

    def state():
        return [*map(dict, (vars(helion.Kernel), vars(split_product), split_product._bound_kernels, os.environ))]

    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    before, inputs = state(), [torch.randn(20, 24), torch.randn(24, 16), torch.randn(16)]
    report = structeq.compare(lambda a, b, bias: a @ b + bias, production, inputs)
    assert report.verdict == "equivalent" and report.to_dict()["checked"]["kernels"] == ["split_product"]
    assert "autotuner" not in str(report)
    assert state() == before and not list(tmp_path.iterdir())
    assert helion._compat.supports_tensor_descriptor() == helion._compat._supports_tensor_descriptor.__wrapped__()


@helion.kernel(static_shapes=False)
def scaled_product(x, y, factor: float, is_shifted: hl.constexpr = False):
    out = torch.empty_like(x)
    for tile in hl.tile(x.size()):
        product = x[tile] * y[tile]
        if is_shifted:
            product = product + y[tile]
        out[tile] = product * factor
    return out


def squaring(is_shifted):
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return scaled_product(x, x.clone(), 1.0)

        @staticmethod
        def backward(ctx, gradient):
            return scaled_product(*ctx.saved_tensors, gradient, factor=2.0, is_shifted=is_shifted)

    return lambda x: Square.apply(x)


def test_a_kernel_without_a_configuration_in_a_forward_and_a_backward():
    x = torch.randn(40, requires_grad=True)
    report = structeq.compare(torch.square, squaring(False), [x])
    assert report.verdict == "equivalent"
    assert any("Helion's autotuner picks for scaled_product" in text for text in report.to_dict()["assumptions"])
    report = structeq.compare(torch.square, squaring(True), [x])
    assert report.verdict == "different" and blamed_line(report) == "product = product + y[tile]"


@helion.kernel(configs=[helion.Config(block_sizes=[32]), helion.Config(block_sizes=[16])])
def centre_in_place(x):
    for tile in hl.tile(x.size(0)):
        x[tile] = x[tile] - x[tile].sum() / 32


def test_each_configuration_is_checked():
    def reference(x):
        x -= x.mean()

    report = structeq.compare(reference, lambda x: centre_in_place(x), [torch.randn(32)])
    assert report.verdict == "different" and "centre_in_place takes {'block_sizes': [16]}" in str(report)


@helion.kernel(config=helion.Config(block_sizes=[8]))
def times_a_constant(x, count):
    count = hl.specialize(count)
    out = torch.empty_like(x)
    for tile in hl.tile(x.size()):
        out[tile] = x[tile] * count
    return out


def test_no_example_of_a_number_that_depends_on_data_is_built_into_the_code():
    report = structeq.compare(lambda x: 3 * x, lambda x: times_a_constant(x, (x > 0).sum().item()), [torch.randn(8)])
    assert report.verdict != "equivalent"
    report = structeq.compare(lambda x: 3 * x, lambda x: times_a_constant(x, 3), [torch.randn(8)])
    assert report.verdict == "equivalent"


def test_helions_own_error_is_the_cause():
    kernel = helion.kernel(centre_in_place.fn, config=helion.Config(block_sizes=[24]))
    with pytest.raises(structeq.StructeqError, match=r"InvalidConfig.*power of two"):
        structeq.compare(lambda x: None, lambda x: kernel(x), [torch.randn(32)])
