"""What "equivalent" means: for each rule, a pair that is proved and a near miss that is not."""

import math

import pytest
import torch
import torch.nn.functional as F

import structeq


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def leaf(*shape, dtype=torch.float32):
    return torch.randn(shape or (4,), dtype=dtype, requires_grad=True)


def verdict(reference, production, *inputs, **options):
    return structeq.compare(reference, production, list(inputs or [torch.randn(4)]), **options).verdict


def assumptions(report):
    return "\n".join(report.to_dict()["assumptions"])


class Step(torch.nn.Module):
    """A module made of a function of `(self, x)` and some state."""

    def __init__(self, function, persistent=True, **state):
        super().__init__()
        self.function = function
        for name, value in state.items():
            if type(value) is torch.Tensor:
                self.register_buffer(name, value, persistent=persistent)
            else:
                setattr(self, name, value)

    def forward(self, x):
        return self.function(self, x)


class Explicit:
    """A program whose backward is a function of the inputs and the output gradient."""

    def __init__(self, function, gradients):
        self.function, self.gradients = function, gradients

    def forward(self, *inputs):
        return self.function(*inputs), inputs

    def backward(self, saved, gradient):
        return self.gradients(*saved, gradient)


def with_backward(function, gradient):
    class Function(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return function(x)

        @staticmethod
        def backward(ctx, g):
            return gradient(g)

    return Function.apply


class TestVariables:
    def test_inputs(self):
        assert verdict(lambda x, y: x * y, lambda x, y: y * x, torch.ones(4), torch.ones(4)) == "equivalent"
        assert verdict(lambda x, y: x * y, lambda x, y: x * x, torch.ones(4), torch.ones(4)) == "different"

    @pytest.mark.parametrize("kind", [lambda t: torch.nn.Parameter(t, requires_grad=False), torch.clone])
    def test_parameters_and_persistent_buffers(self, kind):
        reference = Step(lambda m, x: x * m.w, w=kind(torch.ones(4)))
        assert verdict(reference, Step(lambda m, x: m.w * x, w=kind(torch.zeros(4)))) == "equivalent"
        assert verdict(reference, Step(lambda m, x: x * 1, w=kind(torch.ones(4)))) == "different"

    def test_output_gradients(self):
        right = Explicit(torch.sum, lambda x, g: (g.expand_as(x),))
        assumes_one = Explicit(torch.sum, lambda x, g: (torch.ones_like(x),))
        assert verdict(torch.sum, right, leaf()) == "equivalent"
        assert verdict(torch.sum, assumes_one, leaf()) == "different"


class TestFixed:
    def test_shapes_are_fixed_and_reported(self):
        report = structeq.compare(lambda x: x.mean(), lambda x: x.sum() / 7, [torch.randn(7)])
        assert report.verdict == "equivalent"
        assert "[7]" in str(report)
        assert verdict(lambda x: x.mean(), lambda x: x.sum() / 7, torch.randn(8)) == "different"

    def test_strides(self):
        pair = lambda x: x.reshape(-1), lambda x: x.as_strided((6,), (1,))
        assert verdict(*pair, torch.randn(2, 3)) == "equivalent"
        assert verdict(*pair, torch.randn(3, 2).T) == "different"

    def test_dtypes(self):
        assert verdict(lambda x: x * 2, lambda x: x.float() * 2) == "equivalent"
        assert verdict(lambda x: x * 2, lambda x: x.float() * 2, torch.randn(4).bfloat16()) == "different"

    @pytest.mark.parametrize(("scale", "expected"), [(2, "equivalent"), (3, "different")])
    def test_python_values(self, scale, expected):
        assert verdict(lambda x, s: x * s, lambda x, s: x * 2, torch.randn(4), scale) == expected

    def test_mode_as_constructed(self):
        assert verdict(torch.nn.Dropout().eval(), torch.nn.Identity()) == "equivalent"
        assert verdict(torch.nn.Dropout(), torch.nn.Identity()) == "different"

    @pytest.mark.parametrize(("value", "expected"), [(1.0, "equivalent"), (2.0, "different")])
    def test_other_tensors(self, value, expected):
        table = torch.full((4,), value)
        assert verdict(lambda x: x * 1, lambda x: x * table) == expected
        assert verdict(lambda x: x * 1, Step(lambda m, x: x * m.table, persistent=False, table=table)) == expected


class TestCompared:
    def test_dict_outputs_by_key(self):
        def reference(x):
            return {"a": x.sin(), "b": x.cos()}

        assert verdict(reference, lambda x: {"b": x.cos(), "a": x.sin()}) == "equivalent"
        assert verdict(reference, lambda x: {"b": x.sin(), "a": x.cos()}) == "different"
        assert verdict(reference, lambda x: {"a": x.sin()}) == "different"

    def test_gradients_of_what_requires_grad(self):
        pair = lambda x, y: x * y, lambda x, y: x * y.detach()
        assert verdict(*pair, leaf(), torch.randn(4)) == "equivalent"
        assert verdict(*pair, leaf(), leaf()) == "different"

    def test_final_values_of_inputs(self):
        assert verdict(lambda x: x.add_(1).sum(), lambda x: x.copy_(x + 1).sum()) == "equivalent"
        assert verdict(lambda x: x.add_(1).sum(), lambda x: (x + 1).sum()) == "different"

    @pytest.mark.parametrize("kind", [lambda t: torch.nn.Parameter(t, requires_grad=False), torch.clone])
    def test_final_values_of_state(self, kind):
        def step(function):
            return Step(function, total=kind(torch.zeros(4)))

        reference = step(lambda m, x: m.total.add_(x).sum())
        assert verdict(reference, step(lambda m, x: m.total.copy_(x + m.total).sum())) == "equivalent"
        assert verdict(reference, step(lambda m, x: (m.total + x).sum())) == "different"

    def test_final_position_of_the_generator(self):
        assert verdict(lambda x: x * 2, lambda x: (torch.rand(4), x * 2)[1]) == "different"

    def test_not_the_strides_of_outputs(self):
        assert verdict(lambda x: x * 2, lambda x: (x * 2).T.contiguous().T, torch.randn(2, 3)) == "equivalent"

    def test_new_aliasing_is_an_assumption(self):
        aliased = structeq.compare(lambda x: x.clone(), lambda x: x, [torch.randn(4)])
        assert aliased.verdict == "equivalent"
        assert "share memory" in assumptions(aliased)
        assert not assumptions(structeq.compare(lambda x: x, lambda x: x, [torch.randn(4)]))

    def test_the_report_says_when_no_backward_was_compared(self):
        assert "no backward" in str(structeq.compare(torch.sin, torch.sin, [torch.randn(4)])).lower()
        assert "no backward" not in str(structeq.compare(torch.sin, torch.sin, [leaf()])).lower()


class TestGradients:
    @pytest.mark.parametrize(
        ("unused", "expected"),
        [(lambda y: None, "equivalent"), (torch.zeros_like, "equivalent"), (torch.ones_like, "different")],
    )
    def test_none_equals_zeros(self, unused, expected):
        production = Explicit(lambda x, y: x * 2, lambda x, y, g: (g * 2, unused(y)))
        assert verdict(lambda x, y: x * 2, production, leaf(), leaf()) == expected

    def test_a_gradient_may_be_wider_but_not_narrower(self):
        wide = Explicit(lambda x: x * 2, lambda x, g: (g.float() * 2,))
        narrow = Explicit(lambda x: x * 2, lambda x, g: (g.bfloat16() * 2,))
        assert verdict(lambda x: x * 2, wide, leaf(dtype=torch.bfloat16)) == "equivalent"
        assert verdict(lambda x: x * 2, narrow, leaf()) == "different"

    def test_no_backward(self):
        pair = torch.sin, lambda x: x.detach().sin()
        report = structeq.compare(*pair, [leaf()])
        assert report.verdict == "different"
        assert "--forward-only" in str(report)
        assert verdict(*pair, leaf(), forward_only=True) == "equivalent"

    @pytest.mark.parametrize(
        ("gradient", "expected"),
        [
            (lambda g: g.reshape(-1).mul(2).view(2, 3), "equivalent"),
            (lambda g: g.view(-1).mul(2).view(2, 3), "different"),
            (lambda g: g.as_strided((2, 3), (3, 1)) * 2, "different"),
            (lambda g: g.mul_(2), "different"),
        ],
        ids=["reshape", "view", "as_strided", "in place"],
    )
    def test_output_gradients_may_arrive_expanded_or_transposed(self, gradient, expected):
        assert verdict(lambda x: x * 2, with_backward(lambda x: x * 2, gradient), leaf(2, 3)) == expected


class TestHiddenState:
    def test_a_workspace(self):
        def step(function):
            return Step(function, persistent=False, workspace=torch.zeros(4))

        assert verdict(lambda x: x * 2, step(lambda m, x: m.workspace.copy_(x) * 2)) == "equivalent"
        assert verdict(lambda x: x * 2, step(lambda m, x: m.workspace.add_(x) * 2)) == "different"

    @pytest.mark.parametrize("limit", [1, 5, 1000])
    def test_a_counter(self, limit):
        def count(module, x):
            module.calls += 1
            return x * (2 if module.calls <= limit else 3)

        assert verdict(lambda x: x * 2, Step(count, calls=0)) != "equivalent"

    def test_a_cache(self):
        def cached(make):
            def function(module, x):
                if module.cache is None:
                    module.cache = make(x)
                return x + module.cache

            return Step(function, cache=None)

        assert verdict(lambda x: x + torch.arange(4.0), cached(lambda x: torch.arange(4.0))) == "equivalent"
        assert verdict(lambda x: x + x.sin(), cached(torch.sin)) == "different"


class TestDomain:
    def test_ranges(self):
        pair = lambda x: x * 1, lambda x: x.clamp(max=1)
        assert verdict(*pair, torch.rand(4), ranges={"x": (0, 1)}) == "equivalent"
        assert verdict(*pair, torch.rand(4), ranges={"x": (0, 2)}) == "different"

    def test_inputs_on_which_the_reference_gives_nan_do_not_count(self):
        assert verdict(lambda x: x.sqrt(), lambda x: x.abs().sqrt(), torch.rand(4)) == "equivalent"
        assert verdict(lambda x: x.abs().sqrt(), lambda x: x.sqrt(), torch.rand(4)) == "different"

    def test_indices_are_in_range(self):
        inputs = torch.randint(5, (3,)), torch.randn(5, 2)
        assert verdict(lambda i, w: F.embedding(i, w), lambda i, w: w[i], *inputs) == "equivalent"
        assert verdict(lambda i, w: F.embedding(i, w), lambda i, w: w[i.clamp(max=3)], *inputs) == "different"

    def test_a_label_may_be_the_ignore_index(self):
        def reference(x, y):
            return F.nll_loss(x, y, reduction="none")

        def masked(x, y):
            return torch.where(y != -100, -x.gather(1, torch.where(y != -100, y, 0)[:, None])[:, 0], 0)

        inputs = torch.randn(3, 5), torch.tensor([0, 1, 2])
        assert verdict(reference, masked, *inputs) == "equivalent"
        assert verdict(reference, lambda x, y: -x.gather(1, y[:, None])[:, 0], *inputs) == "different"

    def test_inputs_are_finite_unless_their_example_is_not(self):
        pair = lambda x, mask: x + mask, lambda x, mask: x + 2 * mask - mask
        assert verdict(*pair, torch.randn(2), torch.zeros(2)) == "equivalent"
        assert verdict(*pair, torch.randn(2), torch.tensor([0, -math.inf])) == "different"

    def test_production_may_not_be_undefined_where_the_reference_is_defined(self):
        pair, inputs = (lambda x, y: x * 1, lambda x, y: x * y / y), (torch.randn(4), torch.rand(4) + 1)
        assert verdict(*pair, *inputs, ranges={"y": (1, None)}) == "equivalent"
        assert verdict(*pair, *inputs) == "different"

    def test_overflow_alone_is_no_difference(self):
        assert verdict(lambda x: x.softmax(0), lambda x: x.exp() / x.exp().sum()) == "equivalent"


class TestConstants:
    @pytest.mark.parametrize(
        ("first", "second", "dtype", "expected"),
        [
            (48**-0.5, 1 / math.sqrt(48), torch.float32, "equivalent"),
            (math.sqrt(2 / math.pi), 0.79788456, torch.float32, "equivalent"),
            (0.797884, 0.797885, torch.float32, "different"),
            (0, 1e-12, torch.float32, "different"),
            (2**30, 2**30 + 1, torch.int64, "different"),
        ],
    )
    def test_literals(self, first, second, dtype, expected):
        assert verdict(lambda x: x * first, lambda x: x * second, torch.ones(4, dtype=dtype)) == expected

    @pytest.mark.parametrize(
        ("first", "second", "dtype"),
        [
            (math.sqrt(2 / math.pi), 0.79788456, torch.float64),
            (1, 1 - 1e-7, torch.float32),
            (-1, 1e-7 - 1, torch.float32),
        ],
    )
    def test_close_literals_that_are_not_the_same_constant(self, first, second, dtype):
        assert verdict(lambda x: x * first, lambda x: x * second, torch.ones(4, dtype=dtype)) != "equivalent"

    def test_pairs_that_are_not_identical_are_listed(self):
        report = structeq.compare(lambda x: x * math.sqrt(2 / math.pi), lambda x: x * 0.79788456, [torch.randn(4)])
        assert "0.79788456" in assumptions(report)

    @pytest.mark.parametrize(("fill", "expected"), [(-math.inf, "equivalent"), (-1e4, "different")])
    def test_a_large_number_is_not_infinity(self, fill, expected):
        mask = torch.tensor([False, False, True, False])
        pair = lambda x: x.masked_fill(mask, -math.inf).softmax(0), lambda x: torch.where(mask, fill, x).softmax(0)
        assert verdict(*pair) == expected

    @pytest.mark.parametrize(("last", "expected"), [(0.001, "equivalent"), (0.00101, "different")])
    def test_tables(self, last, expected):
        pair = lambda x: x * 10 ** -torch.arange(4.0), lambda x: x * torch.tensor([1, 0.1, 0.01, last])
        assert verdict(*pair) == expected


class TestCasts:
    @pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
    def test_to_sixteen_bits_or_more_is_rounding(self, dtype):
        report = structeq.compare(lambda x: x.sin(), lambda x: x.to(dtype).sin().float(), [torch.randn(4)])
        assert (report.verdict, report.level) == ("equivalent", "algebraic")

    @pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.int32, torch.bool])
    def test_any_other_is_an_operation(self, dtype):
        assert verdict(lambda x: x.to(dtype).float() * 2, lambda x: 2 * x.to(dtype).float()) == "equivalent"
        assert verdict(lambda x: x * 2, lambda x: 2 * x.to(dtype).float()) == "different"

    def test_integers_wrap(self):
        small = torch.tensor([1, 2, 3], dtype=torch.int8)
        assert verdict(lambda x: x.long(), lambda x: x.int().long(), small) == "equivalent"
        assert verdict(lambda x: x.long() * 2, lambda x: (x * 2).long(), small) == "different"


def opaque_op(name):
    @torch.library.custom_op(f"meaning::{name}", mutates_args=())
    def op(x: torch.Tensor, scale: float) -> torch.Tensor:
        return x.contiguous().sin() * scale

    op.register_fake(lambda x, scale: x.new_empty(x.shape))
    return op


wave, twin = opaque_op("wave"), opaque_op("twin")


class TestOpaqueOps:
    def test_equal_calls_match_and_purity_is_an_assumption(self):
        report = structeq.compare(lambda x: wave(x + 1, 2.0), lambda x: wave(1 + x, 2.0), [torch.randn(4)])
        assert report.verdict == "equivalent"
        assert "wave is pure" in assumptions(report)

    @pytest.mark.parametrize(
        ("production", "expected"),
        [
            (lambda x: wave(x, 3.0), "different"),
            (lambda x: twin(x, 2.0), "unknown"),
            (lambda x: wave(x.T.contiguous().T, 2.0), "unknown"),
        ],
        ids=["arguments", "implementation", "strides"],
    )
    def test_other_calls_do_not(self, production, expected):
        assert verdict(lambda x: wave(x, 2.0), production, torch.randn(2, 3)) == expected


class TestKinks:
    def test_matching_autograds_choice(self):
        assert verdict(torch.relu, Explicit(torch.relu, lambda x, g: (g * (x > 0),)), leaf()) == "equivalent"

    @pytest.mark.parametrize(
        ("function", "gradient"),
        [(torch.relu, lambda x, g: (g * (x >= 0),)), (torch.amax, lambda x, g: (g * (x == x.amax()),))],
        ids=["kink", "tie"],
    )
    def test_another_choice_is_a_labelled_difference_that_can_be_waived(self, function, gradient):
        report = structeq.compare(function, Explicit(function, gradient), [leaf()])
        assert report.verdict == "different"
        assert report.to_dict()["counterexample"]["at_kink"]
        assert "--ignore-kinks" in str(report)
        assert verdict(function, Explicit(function, gradient), leaf(), ignore_kinks=True) == "equivalent"

    def test_a_wider_difference_is_not_waived(self):
        production = Explicit(torch.relu, lambda x, g: (g * (x > 0.5),))
        assert verdict(torch.relu, production, leaf(), ignore_kinks=True) == "different"


class TestRandomness:
    def test_draws_pair_in_order(self):
        def reference(x):
            return x * torch.rand(4) + torch.rand(4)

        assert verdict(reference, lambda x: torch.rand_like(x) * x + torch.rand(4)) == "equivalent"
        assert verdict(reference, lambda x: torch.rand(4) + x * torch.rand(4)) == "different"

    def test_dropout(self):
        assert verdict(lambda x: F.dropout(x, 0.25), torch.nn.Dropout(0.25), leaf(16)) == "equivalent"
        assert verdict(lambda x: F.dropout(x, 0.25), torch.nn.Dropout(0.3), leaf(16)) == "different"


class TestMemory:
    @pytest.mark.parametrize(("written", "expected"), [(4, "equivalent"), (3, "different")])
    def test_uninitialised(self, written, expected):
        def production(x):
            out = torch.empty_like(x)
            out[:written] = x[:written] * 2
            return out

        assert verdict(lambda x: x * 2, production) == expected

    def test_uninitialised_times_zero(self):
        assert verdict(lambda x: x * 2, lambda x: torch.empty_like(x).zero_() + x * 2) == "equivalent"
        assert verdict(lambda x: x * 2, lambda x: torch.empty_like(x) * 0 + x * 2) == "different"

    def test_racing_writes(self):
        def scatter(accumulate):
            return lambda x, i: torch.zeros(4).index_put_((i,), x, accumulate=accumulate)

        def reference(x, i):
            return torch.zeros(4).index_add(0, i, x)

        inputs, ranges = (torch.randn(4), torch.arange(4)), {"i": (0, 3)}
        assert verdict(reference, scatter(True), *inputs, ranges=ranges) == "equivalent"
        assert verdict(reference, scatter(False), *inputs, ranges=ranges) == "different"
