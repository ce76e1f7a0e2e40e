"""Captured graphs, replayed against eager runs."""

import copy
import ctypes
import inspect

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import structeq


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def examples(requires_grad=True):
    return [torch.randn(3, 3, requires_grad=requires_grad) for _ in range(2)]


def run_eagerly(program, inputs):
    """The graph's arguments by name, and the results that it should give, for a program with one output."""
    inputs = [tensor.detach().clone().requires_grad_(tensor.requires_grad) for tensor in inputs]
    is_module = isinstance(program, torch.nn.Module)
    tensors = dict(zip(inspect.signature(program.forward if is_module else program).parameters, inputs))
    tensors |= program.state_dict(keep_vars=True) if is_module else {}
    arguments = {name: tensor.detach().clone() for name, tensor in tensors.items()}
    torch.manual_seed(1)
    output = program(*inputs)
    results = {"output": output.detach().clone()}
    if output.requires_grad:
        gradient = torch.randn(output.shape, generator=torch.Generator().manual_seed(2)).to(output.dtype)
        arguments["output.grad"] = gradient.clone()
        output.backward(gradient)
    for name, tensor in tensors.items():
        if tensor.requires_grad:
            results[f"{name}.grad"] = tensor.grad
        if not torch.equal(tensor, arguments[name]):
            results[f"{name} (final value)"] = tensor.detach()
    return arguments, results


def assert_replays(program, inputs, eager=None):
    graph = structeq.capture(program, inputs)
    assert isinstance(graph, torch.fx.GraphModule)
    graph.graph.lint()
    assert not [node for node in graph.graph.nodes if getattr(getattr(node.target, "_schema", None), "is_mutable", 0)]
    # Other values than the examples, which the graph must not have baked in.
    fresh = [torch.rand_like(tensor).sub(0.25).requires_grad_(tensor.requires_grad) for tensor in inputs]
    arguments, expected = run_eagerly(eager or program, fresh)
    untouched = copy.deepcopy(arguments)
    torch.manual_seed(1)
    actual = graph(*(arguments[node.meta["name"]] for node in graph.graph.find_nodes(op="placeholder")))
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(arguments, untouched, rtol=0, atol=0)


class StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.round()

    @staticmethod
    def backward(ctx, g):
        return g * ctx.saved_tensors[0].cos()


@torch.library.custom_op("replay::triple", mutates_args=())
def triple(x: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(x.detach().numpy() * 3)


triple.register_fake(torch.empty_like)
triple.register_autograd(lambda ctx, g: triple(g) + 1)


@torch.library.custom_op("replay::increment", mutates_args=["x"])
def increment(x: torch.Tensor) -> None:
    x.numpy()[...] += 1


def block(x, w):
    return F.dropout((x @ w).tanh(), 0.5) * x


def tensor_hook(x, w):
    y = x @ w
    y.register_hook(lambda g: g.clamp(-0.1, 0.1))
    return y.sin()


def saved_tensor_hooks(x, w):
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t.bfloat16(), lambda t: t.float()):
        return (x @ w).sin()


def autocast(x, w):
    with torch.autocast("cpu", torch.bfloat16):
        return (x @ w).relu() @ w


def writes_through_views(x, w):
    y = x * w
    row = y[0]
    y.T[1:].mul_(2)
    y.diagonal().add_(w[0])
    y.view(-1)[::4] = 0
    return y + row


DIFFERENTIABLE = {
    "function with its own backward": lambda x, w: StraightThrough.apply(x @ w),
    "custom op": lambda x, w: triple(x @ w),
    "tensor hook": tensor_hook,
    "saved tensor hooks": saved_tensor_hooks,
    "dropout": block,
    "checkpoint": lambda x, w: checkpoint(block, x, w, use_reentrant=False),
    "reentrant checkpoint": lambda x, w: checkpoint(block, x, w, use_reentrant=True),
    "checkpoint that draws again": lambda x, w: checkpoint(block, x, w, use_reentrant=True, preserve_rng_state=False),
    "autocast": autocast,
    "in place": lambda x, w: (x @ w).add_(x).relu_(),
    "writes through views": writes_through_views,
    "constant table": lambda x, w: x @ w * torch.tensor([1.0, 2.0, 4.0]),
}


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_forward_and_backward(name):
    assert_replays(DIFFERENTIABLE[name], examples())


MUTATING = {
    "whole": lambda x, w: x.mul_(w) + 1,
    "through a view": lambda x, w: x[1:].T.add_(w[:, :2]).sum() + x,
    "out": lambda x, w: torch.mm(x, x, out=w) + 1,
    "data": lambda x, w: x.data.copy_(w) * x,
    "custom op": lambda x, w: (increment(x[0]), x * w)[1],
}


@pytest.mark.parametrize("name", MUTATING)
def test_mutated_inputs(name):
    assert_replays(MUTATING[name], examples(requires_grad=False))


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3))

    def forward(self, x):
        return self.layers(x).tanh()


@pytest.mark.parametrize("training", [True, False])
def test_parameters_and_mutated_buffers(training):
    assert_replays(Net().train(training), [torch.randn(8, 3, requires_grad=True)])


@pytest.mark.parametrize(
    "register",
    [
        lambda layer: layer.register_forward_pre_hook(lambda module, args: args[0] * 2),
        lambda layer: layer.register_forward_hook(lambda module, args, output: output + 1),
        lambda layer: layer.register_full_backward_hook(lambda module, into, out: (into[0] * 3,)),
        lambda layer: layer.weight.register_hook(lambda g: g * 4),
    ],
    ids=["forward pre", "forward", "backward", "parameter"],
)
def test_module_hooks(register):
    model = Net().eval()
    register(model.layers[0])
    assert_replays(model, examples()[:1])


@pytest.mark.parametrize("flavour", [{"foreach": False}, {"foreach": True}, {"fused": True}], ids=str)
@pytest.mark.parametrize(("optimizer", "options"), [(torch.optim.SGD, {"momentum": 0.9}), (torch.optim.AdamW, {})])
def test_optimizer_steps(optimizer, options, flavour):
    def step(w, g):
        stepper = optimizer([w], lr=0.1, weight_decay=0.1, **options, **flavour)
        for scale in (1, 2):
            w.grad = g * scale
            stepper.step()
        return w.sum()

    assert_replays(step, examples(requires_grad=False))


def test_compiled_code():
    compiled = torch.compile(block)
    assert_replays(compiled, examples(), eager=block)
    assert_replays(lambda x, w: compiled(x, w) + 1, examples(), eager=lambda x, w: block(x, w) + 1)


@pytest.mark.parametrize(
    "wrap",
    [torch.compile, torch.fx.symbolic_trace, lambda model: torch.export.export(model, (torch.randn(3, 3),))],
    ids=["compiled", "GraphModule", "ExportedProgram"],
)
def test_wrapped_modules(wrap):
    model = Net().eval()
    assert_replays(wrap(model), examples()[:1], eager=model)


def test_forward_only():
    x, w = examples()
    graph = structeq.capture(lambda x, w: x @ w, [x, w], forward_only=True)
    torch.testing.assert_close(graph(x, w), {"output": x @ w})


def line_of(function, offset):
    return function.__code__.co_firstlineno + offset


def calls_of(graph, name):
    nodes = [node for node in graph.graph.nodes if str(node.target).startswith(f"aten.{name}.")]
    assert nodes
    return [node.meta for node in nodes]


def test_every_node_knows_where_it_came_from():
    graph = structeq.capture(Net().eval(), examples()[:1])
    metas = [node.meta for node in graph.graph.nodes if node.op == "call_function"]
    assert {(meta["file"], meta["line"]) for meta in metas} == {(__file__, line_of(Net.forward, 1))}
    assert all("return self.layers(x).tanh()" in meta["stack_trace"] for meta in metas)
    assert {(meta["module"], meta["phase"]) for meta in metas} == {
        (module, phase) for module in ("", "layers.0", "layers.1") for phase in ("forward", "backward")
    }


def test_a_hand_written_backward_has_its_own_lines():
    def program(x):
        return StraightThrough.apply(x)

    graph = structeq.capture(program, examples()[:1])
    (forward,), (backward,) = calls_of(graph, "round"), calls_of(graph, "cos")
    assert (forward["line"], forward["phase"]) == (line_of(StraightThrough.forward, 3), "forward")
    assert (backward["line"], backward["phase"]) == (line_of(StraightThrough.backward, 2), "backward")
    assert forward["stack_trace"].index("in program") < forward["stack_trace"].index("in forward")


def assigns_data(x):
    y = x.clone()
    y.data = x * 2
    return y


def takes_a_pointer(x):
    out = torch.zeros_like(x)
    ctypes.memset(out.data_ptr(), 0, 0)
    return out


@pytest.mark.parametrize(("program", "name"), [(assigns_data, r"\.data = "), (takes_a_pointer, "data_ptr")])
def test_what_cannot_be_represented_is_refused_by_name(program, name):
    with pytest.raises(structeq.StructeqError, match=name) as caught:
        structeq.capture(program, [torch.randn(3)])
    assert f"test_capture.py:{line_of(program, 2)}" in str(caught.value)
    assert "fix:" in str(caught.value)


def test_a_refused_program_is_still_searched_by_running_it():
    assert structeq.compare(lambda x: x * 2, assigns_data, [torch.randn(3)]).verdict == "unknown"
    assert structeq.compare(lambda x: x * 1, assigns_data, [torch.randn(3)]).verdict == "different"


def test_a_refusal_cannot_be_swallowed():
    def program(x):
        try:
            return assigns_data(x)
        except Exception:
            return x

    with pytest.raises(structeq.StructeqError, match=r"\.data = "):
        structeq.capture(program, [torch.randn(3)])


@pytest.mark.parametrize(("step", "verdict"), [(3, "equivalent"), (2, "different")])
@pytest.mark.parametrize("select", [lambda x, mask: x[mask], lambda x, mask: x.masked_select(mask)])
def test_a_fixed_mask_selects_known_positions(select, step, verdict):
    def production(x):
        return select(x, (torch.ones_like(x).cumsum(0) - 1) % step == 0)[:100]

    assert structeq.compare(lambda x: x[::3], production, [torch.randn(300)]).verdict == verdict
