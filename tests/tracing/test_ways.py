"""A proof covers each way in which a training loop may call a program."""

import subprocess
import sys
import types

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import structeq
from structeq.options import Options
from structeq.pipeline.capturing import capture_pair
from structeq.programs.loading import ObjectPair
from structeq.programs.program import Hooks
from tests.oracles import unchecked


def leaf(*shape):
    return torch.randn(*shape, requires_grad=True)


def function(forward, backward):
    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    return type("Custom", (torch.autograd.Function,), methods).apply


def assumptions(report):
    assert report.verdict == "equivalent", report
    return " | ".join(report.to_dict()["assumptions"])


def check(report, circumstances):
    """A fault is refuted in those circumstances, and with none, its correct twin is proved."""
    assert report.verdict == ("different" if circumstances else "equivalent"), report
    assert circumstances in " ".join(str(report).split())


# These use `unchecked`, so that capture must find the fault, and not the replay that follows a proof.


@pytest.mark.parametrize(("factor", "circumstances"), [(2, ""), (3, "no gradients are needed")])
@pytest.mark.parametrize("trains", [lambda x: torch.is_grad_enabled(), lambda x: x.requires_grad])
def test_a_way_for_inference(trains, factor, circumstances):
    check(unchecked(lambda x: x * 2, lambda x: x * 2 if trains(x) else x * factor, [leaf(200)]), circumstances)


def test_a_hook_that_raises_without_gradients_is_listed():
    def hooked(x):
        y = x * 2
        y.register_hook(lambda gradient: gradient)
        return y

    assert "never happens that no gradients are needed" in assumptions(
        structeq.compare(lambda x: x * 2, hooked, [leaf(3)])
    )


@pytest.mark.parametrize(("factor", "circumstances"), [(2, ""), (3, "is_compiling() is true")])
def test_a_way_for_the_compiler(factor, circumstances):
    def production(x):
        return x * factor if torch.compiler.is_compiling() else x * 2

    check(unchecked(lambda x: x * 2, production, [leaf(3)]), circumstances)


@pytest.mark.parametrize("index", [0, 1])
def test_a_gradient_guarded_by_the_wrong_flag_is_listed(index):
    def forward(ctx, x, w):
        ctx.save_for_backward(x, w)
        return x * w

    def backward(ctx, dy):
        x, w = ctx.saved_tensors
        return dy * w, dy * x if ctx.needs_input_grad[index] else None

    custom = function(forward, backward)
    report = structeq.compare(lambda x, w: x * w, lambda x, w: custom(x, w), [leaf(3), leaf(3)])
    assert ("requires_grad is off for x" in assumptions(report)) == (index == 0)


@pytest.mark.parametrize(
    ("dx", "circumstances"),
    [(lambda dy: dy * 2, ""), (lambda dy: None, ""), (torch.zeros_like, ""), (torch.neg, "requires_grad is set on x")],
)
def test_a_gradient_that_no_example_asks_for(dx, circumstances):
    custom = function(lambda ctx, x: x * 2, lambda ctx, dy: dx(dy))
    report = unchecked(lambda x: x * 2, lambda x: custom(x), [torch.randn(3)])
    check(report, circumstances)


def test_a_gradient_that_is_left_out_in_part_is_not_held_against_production():
    partial = function(lambda ctx, x: x * 2, lambda ctx, dy: None)
    whole = function(lambda ctx, x: x * 3, lambda ctx, dy: dy * 3)
    report = unchecked(lambda x: x * 2 + x * 3, lambda x: partial(x) + whole(x), [torch.randn(3)])
    assert report.verdict == "equivalent" and "x.grad" not in report.to_dict()["compared"]


@pytest.mark.parametrize(
    ("take", "circumstances"),
    [(None, ""), (list.pop, "other forwards run before"), (lambda kept: kept.pop(0), "earlier forwards still")],
)
def test_forwards_that_wait_for_their_backwards(take, circumstances):
    kept = []

    def forward(ctx, x):
        ctx.y = x.exp()
        kept.extend([ctx.y] if take else [])
        return ctx.y.clone()

    custom = function(forward, lambda ctx, dy: dy * (take(kept) if take else ctx.y))
    check(unchecked(torch.exp, lambda x: custom(x), [leaf(3)]), circumstances)


@pytest.mark.parametrize(("adds", "circumstances"), [(True, ""), (False, "gradients accumulate")])
def test_a_backward_that_writes_the_gradient_itself(adds, circumstances):
    def forward(ctx, w):
        ctx.w = w
        return w * 2

    def backward(ctx, dy):
        ctx.w.grad = ctx.w.grad + dy * 2 if adds and ctx.w.grad is not None else dy * 2

    custom = function(forward, backward)
    check(unchecked(lambda w: w * 2, lambda w: custom(w), [leaf(3)]), circumstances)


@pytest.mark.parametrize(("gives_up", "circumstances"), [(False, ""), (True, "no gradient arrives at output.1")])
def test_an_output_that_gets_no_gradient(gives_up, circumstances):
    def forward(ctx, x):
        ctx.set_materialize_grads(False)
        return x * 2, x * 3

    def backward(ctx, first, second):
        if gives_up and second is None:
            return None
        return (0 if first is None else first * 2) + (0 if second is None else second * 3)

    custom = function(forward, backward)
    check(unchecked(lambda x: (x * 2, x * 3), lambda x: custom(x), [leaf(3)]), circumstances)


@pytest.mark.parametrize(
    ("packed", "circumstances"),
    [
        (lambda dy: dy.contiguous().as_strided(dy.shape, (130, 1)), ""),
        (lambda dy: (dy if dy.stride(1) == 1 else dy.contiguous()).as_strided(dy.shape, (130, 1)), "arrive sliced"),
        (lambda dy: dy.contiguous().as_strided(dy.shape, (130, 1), 0), "arrive at an offset"),
    ],
)
def test_gradients_with_any_strides(packed, circumstances):
    custom = function(lambda ctx, x: x * 2, lambda ctx, dy: packed(dy) * 2)
    check(unchecked(lambda x: x * 2, lambda x: custom(x), [leaf(3, 130)]), circumstances)


class Doubled(nn.Linear):
    def forward(self, x):
        return x @ (2 * self.weight)


def test_a_hook_that_is_added_at_each_call():
    class Hooked(nn.Linear):
        def forward(self, x):
            self.weight.register_hook(lambda gradient: gradient * 2)
            return x @ (self.weight + self.weight.detach())

    production = Hooked(3, 3)
    check(unchecked(Doubled(3, 3), production, [leaf(3)]), "when")
    assert not production.weight._backward_hooks


@pytest.mark.parametrize("on_the_tensor", [False, True])
def test_a_cache_by_identity(on_the_tensor):
    last = {}

    def production(x):
        cache = vars(x) if on_the_tensor else last
        if cache.get("x") is not x:
            cache.update(x=x, y=x.exp())
        return cache["y"].clone()

    check(unchecked(torch.exp, production, [torch.randn(3)]), "the same tensors hold new values")


@pytest.mark.parametrize(
    ("backward", "need"),
    [
        (lambda ctx, dy: dy.contiguous().mul_(ctx.y), "nobody else reads output.grad"),
        (lambda ctx, dy: ctx.y.mul_(dy), "the backward runs twice"),
    ],
)
def test_what_production_needs_of_its_caller_is_listed(backward, need):
    def forward(ctx, x):
        ctx.y = x.exp()
        return ctx.y.clone()

    custom, modest = function(forward, backward), function(forward, lambda ctx, dy: dy * ctx.y)
    assert need in assumptions(structeq.compare(torch.exp, lambda x: custom(x), [leaf(3)]))
    assert assumptions(structeq.compare(torch.exp, lambda x: modest(x), [leaf(3)])) == ""


def test_an_output_that_only_productions_backward_reads_is_listed():
    def forward(ctx, x):
        ctx.save_for_backward(y := x * 2)
        return y

    custom = function(forward, lambda ctx, dy: dy * 2 + 0 * ctx.saved_tensors[0])
    report = structeq.compare(lambda x: x * 2, lambda x: custom(x), [leaf(3)])
    assert "nobody writes to output before the backward" in assumptions(report)


@pytest.mark.parametrize(("offset", "verdict"), [(None, "equivalent"), (4, "equivalent"), (0, "different")])
def test_an_example_keeps_its_place_in_its_storage(offset, verdict):
    inputs = [torch.randn(4, 12)[:, 4:8]]
    assert unchecked(lambda x: x * 2, lambda x: x.as_strided((4, 4), (12, 1), offset) * 2, inputs).verdict == verdict


@pytest.mark.parametrize("reads_it_in_training", [False, True])
def test_a_cache_that_is_filled_without_gradients(reads_it_in_training):
    class Cached(nn.Linear):
        doubled = None

        def forward(self, x):
            if not torch.is_grad_enabled() and (self.doubled is None or reads_it_in_training):
                self.doubled = 2 * self.weight
            is_fresh = self.doubled is None or (torch.is_grad_enabled() and not reads_it_in_training)
            return x @ (2 * self.weight if is_fresh else self.doubled)

    check(unchecked(Doubled(3, 3), Cached(3, 3), [leaf(3)]), "called a second time")


def test_a_gap_between_the_outermost_slices_of_a_gradient():
    def backward(ctx, dy):
        return (dy if dy.stride()[1:] == (4, 1) else dy.contiguous()).as_strided(dy.shape, (12, 4, 1)) * 2

    custom = function(lambda ctx, x: x * 2, backward)
    check(unchecked(lambda x: x * 2, lambda x: custom(x), [leaf(2, 3, 4)]), "sliced along the second axis")


def test_two_workspaces_that_take_turns():
    pair = [torch.empty(3), torch.empty(3)]

    def forward(ctx, x):
        pair.reverse()
        ctx.y = torch.exp(x, out=pair[0])
        return ctx.y.clone()

    custom = function(forward, lambda ctx, dy: dy * ctx.y)
    check(unchecked(torch.exp, lambda x: custom(x), [leaf(3)]), "other forwards run before")


def test_a_reentrant_checkpoint_needs_an_input_that_requires_grad():
    class Checkpointed(Doubled):
        def forward(self, x):
            return checkpoint(super().forward, x, use_reentrant=True)

    assert "requires_grad is off for x" in assumptions(structeq.compare(Doubled(3, 3), Checkpointed(3, 3), [leaf(3)]))


def test_a_gradient_in_a_workspace_that_the_first_call_makes_is_listed():
    kept = {}

    def backward(saved, dy):
        return torch.mul(dy, 2, out=kept.setdefault("dx", torch.empty(3)))

    production = types.SimpleNamespace(forward=lambda x: (x * 2, None), backward=backward)
    assert "share memory" in assumptions(structeq.compare(lambda x: x * 2, production, [leaf(3)]))


def test_a_setting_that_a_call_leaves_changed_is_listed():
    def production(x):
        y = x * 2
        torch.set_grad_enabled(False)
        return y

    assert "the grad mode stays changed" in assumptions(structeq.compare(lambda x: x * 2, production, [leaf(3)]))


def for_inference(ctx, dy):
    raise NotImplementedError


@pytest.mark.parametrize(
    ("backward", "verdict"), [(lambda ctx, dy: dy.mull(2), "different"), (for_inference, "equivalent")]
)
def test_a_backward_that_raises_once_a_gradient_is_asked_for(backward, verdict):
    custom = function(lambda ctx, x: x * 2, backward)
    assert structeq.compare(lambda x: x * 2, lambda x: custom(x), [torch.randn(3)]).verdict == verdict


def test_a_program_without_state_is_traced_in_no_other_way():
    pair = ObjectPair(nn.Linear(3, 3), nn.Linear(3, 3), [leaf(3)], Hooks(), None)
    assert [trace.variants for trace in capture_pair(pair, Options()).traces] == [[], []]


REPRODUCED = {
    "no gradients": "def forward(x):\n    return x * (2 if torch.is_grad_enabled() else 3)",
    "unasked gradient": "def forward(x):\n    return x * 2, None\ndef backward(saved, dy):\n    return dy",
    "storage offset": "def forward(x):\n    return x.as_strided(x.shape, x.stride(), 0) * 2",
}


@pytest.mark.slow
@pytest.mark.parametrize("fault", REPRODUCED)
def test_a_repro_script_calls_the_programs_in_the_same_way(fault, write, tmp_path):
    reference = write("ref.py", "def forward(x):\n    return x * 2\ndef get_inputs():\n    return [torch.randn(6)[2:]]")
    script = structeq.compare_files(reference, write("prod.py", REPRODUCED[fault])).save_repro(tmp_path / "repro.py")
    assert subprocess.run([sys.executable, script], capture_output=True, text=True).stdout.endswith(
        "1 of the 1 results that were reported differ\n"
    )
