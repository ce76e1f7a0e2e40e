"""Inductor's private API: its passes and its code for a CUDA device, on a machine that may have none.

Autograd cannot run on fake CUDA tensors there, so Dynamo and AOTAutograd trace for the CPU. Each graph of their pair is
then moved to the fake device.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch._dynamo.device_interface import CudaInterface
from torch._inductor import compile_fx, config, pattern_matcher, scheduler
from torch._inductor.fx_passes.post_grad import view_to_reshape
from torch._inductor.graph import GraphLowering
from torch._inductor.utils import BoxedBool
from torch._inductor.virtualized import V
from torch._subclasses.fake_tensor import FakeTensor, in_kernel_invocation_manager
from torch.fx import GraphModule, Node
from torch.fx.passes.graph_transform_observer import GraphTransformObserver
from torch.utils import _triton

from structeq.gpu import models
from structeq.gpu.answers import CUDA, properties_of
from structeq.runtime import private
from structeq.runtime.generated import MADE_BY
from structeq.runtime.moving import CPU
from structeq.runtime.patching import patched

Boxed = Callable[[list[Any]], Any]

_SETTINGS = {
    "fx_graph_cache": False,
    "fx_graph_remote_cache": False,
    "autotune_local_cache": False,
    "autotune_remote_cache": False,
    "compile_threads": 1,
    "fallback_random": True,  # eager's stream of random numbers, which is the reference's
    "shape_padding": False,  # it times products
    "triton.cudagraphs": False,
}
_GUARDED = ("__getitem__", "__setitem__", "__invert__", "copy_", "contiguous", "nonzero")
_compile_graph: Callable[..., Any] = compile_fx._compile_fx_inner


@contextmanager
def graphs_through(lower: Callable[[GraphModule, list[Any], dict[str, Any]], Boxed]) -> Iterator[None]:
    def replacement(graph: GraphModule, examples: list[Any], **options: Any) -> Boxed:
        return lower(graph, examples, options)

    with patched(compile_fx, _compile_fx_inner=replacement), config.patch(_SETTINGS), _authors_noted():
        yield


@contextmanager
def _authors_noted() -> Iterator[None]:
    """Each node that a pattern or a pass makes or changes gets its name."""

    @contextmanager
    def changes_noted(graph: torch.fx.Graph, author: str) -> Iterator[None]:
        before = {node: (_meaning_of(node), node.meta.get(MADE_BY)) for node in graph.nodes}
        yield
        for node in graph.nodes:
            meaning, earlier = before.get(node, (None, None))
            if meaning != _meaning_of(node) and node.meta.get(MADE_BY) == earlier:
                node.meta[MADE_BY] = author

    def of_a_pattern(original: Callable[..., None]) -> Callable[..., None]:
        def apply(entry: Any, match: Any, graph: torch.fx.Graph, node: Node) -> None:
            name = getattr(entry, "pattern_name", None) or getattr(getattr(entry, "handler", None), "__name__", None)
            with changes_noted(graph, f"the pattern {name or node.target}"):
                original(entry, match, graph, node)

        return apply

    def of_a_pass(original: Callable[..., Any]) -> Callable[..., Any]:
        def apply(observer: Any, function: Any) -> Any:
            with changes_noted(observer.gm.graph, f"the pass {observer.passname}"):
                return original(observer, function)

        return apply

    observer = GraphTransformObserver
    with ExitStack() as stack:
        for entry in (pattern_matcher.GraphPatternEntry, pattern_matcher.ReplacementPatternEntry):
            stack.enter_context(patched(entry, apply=of_a_pattern(entry.apply)))
        for name in ("apply_gm_pass", "apply_graph_pass"):
            stack.enter_context(patched(observer, **{name: of_a_pass(getattr(observer, name))}))
        yield


def _meaning_of(node: Node) -> object:
    """Whatever nodes it is given."""
    return node.target, [value for value in (*node.args, *node.kwargs.values()) if isinstance(value, int | float | str)]


def draws(node: Node) -> bool:
    """Fused attention is marked so for the sake of its dropout, which it always draws as in eager."""
    is_random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
    return is_random and "attention" not in str(node.target)


def copy_of(graph: GraphModule) -> GraphModule:
    """Passes change a graph in place. Fake tensors stay as they are."""
    own = torch.fx.Graph()
    output = own.output(own.graph_copy(graph.graph, {}))
    output.meta = dict(graph.graph.output_node().meta)
    copied = GraphModule(graph, own)
    copied.meta = dict(graph.meta)
    copied.shape_env = getattr(graph, "shape_env", None)
    return copied


def boxed(function: Callable[..., Any]) -> Boxed:
    def call(arguments: list[Any]) -> Any:
        return function(*arguments)

    call._boxed_call = True  # type: ignore[attr-defined]
    return call


def after_its_passes(graph: GraphModule, examples: list[Any], options: dict[str, Any]) -> Boxed:
    """The patterns that go straight to Inductor's loops belong to the next stage."""
    constants, examples = _moved_to_the_gpu(graph, examples)
    with _a_gpu_described(), patched(pattern_matcher.LoweringPatternEntry, apply=lambda *match: None):
        view_to_reshape(graph)
        with torch.no_grad():
            mode = compile_fx.fake_tensor_prop(graph, examples)
        with V.set_fake_mode(mode):
            compile_fx._recursive_post_grad_passes(graph, is_inference=options.get("is_inference", False))
    _set_devices(graph, CPU)
    return boxed(lambda *arguments: graph(*arguments, *constants))


def as_kernels(graph: GraphModule, examples: list[Any], options: dict[str, Any]) -> Boxed:
    from structeq.gpu import output_code  # it needs Triton

    constants, examples = _moved_to_the_gpu(graph, examples)
    modules = []

    def load(lowering: Any, code: Any) -> Any:
        modules.append(module := output_code.loaded(code.value, lowering.constants, lowering.module))
        lowering.cache_key, lowering.cache_path, lowering.cache_linemap = module.key, module.__file__, []
        return module

    with _a_gpu_described(), config.patch(_SETTINGS), patched(GraphLowering, _compile_to_module_lines=load):
        without_kernels = _compile_graph(graph, examples, **options | {"cudagraphs": BoxedBool(False)})
    call = functools.partial(output_code.run, modules[0].call) if modules else without_kernels
    return boxed(lambda *arguments: call([*arguments, *constants]))


def _moved_to_the_gpu(graph: GraphModule, examples: list[Any]) -> tuple[list[torch.Tensor], list[Any]]:
    """The graph's constant tensors, which become its last inputs, and examples for all of its inputs."""
    mode = torch._guards.detect_fake_mode(examples) or V.fake_mode
    moved: dict[int, Any] = {}

    def on_the_gpu(value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        if id(value) not in moved:
            like = value if isinstance(value, FakeTensor) else mode.from_tensor(value, static_shapes=True)
            with in_kernel_invocation_manager(mode), torch.no_grad():
                moved[id(value)] = value, FakeTensor(mode, like.detach(), CUDA)
        return moved[id(value)][1]

    constants: list[torch.Tensor] = []
    for node in graph.graph.find_nodes(op="get_attr"):
        if isinstance(value := functools.reduce(getattr, node.target.split("."), graph), torch.Tensor):
            first = next(other for other in graph.graph.nodes if other.op != "placeholder")
            with graph.graph.inserting_before(first):
                placeholder = graph.graph.placeholder(f"constant_{len(constants)}")
            placeholder.meta["val"] = value
            node.replace_all_uses_with(placeholder)
            graph.graph.erase_node(node)
            constants.append(value)
    for module in (module for module in graph.modules() if isinstance(module, GraphModule)):
        for node in (node for node in module.graph.nodes if "val" in node.meta):
            node.meta["val"] = private.tree_map(on_the_gpu, node.meta["val"])
    _set_devices(graph, CUDA)
    return constants, [on_the_gpu(value) for value in (*examples, *constants)]


def _set_devices(graph: GraphModule, device: torch.device) -> None:
    def replaced(value: Any) -> Any:
        return device if isinstance(value, torch.device) and value.type != "meta" else value

    for module in (module for module in graph.modules() if isinstance(module, GraphModule)):
        for node in module.graph.nodes:
            node.args, node.kwargs = torch.fx.node.map_aggregate((node.args, node.kwargs), replaced)
        module.recompile()


def _without_a_device_guard(name: str) -> Callable[..., Any]:
    """Such a method selects its tensor's device in C++, which a build without CUDA cannot. It gets it as the CPU's."""

    def method(*args: Any, **kwargs: Any) -> Any:
        given = [
            leaf for leaf in private.tree_leaves(args) if isinstance(leaf, FakeTensor) and leaf.fake_device == CUDA
        ]
        result = None
        try:
            for tensor in given:
                tensor.fake_device = CPU
            result = getattr(torch.Tensor, name)(*args, **kwargs)
            return result
        finally:
            for tensor in (*given, *([result] if given and isinstance(result, FakeTensor) else [])):
                tensor.fake_device = CUDA

    return method


@contextmanager
def _a_gpu_described() -> Iterator[None]:
    model = models.current()
    properties = properties_of(model)
    answers: dict[str, Any] = {
        "get_device_properties": lambda *device: properties,
        "current_device": lambda: CUDA.index,
    }
    of_the_interface = {name: staticmethod(answer) for name, answer in answers.items()}
    with ExitStack() as stack:
        for owner, replacements in (
            (torch.cuda, answers | {"get_device_capability": lambda *device: model.capability}),
            (
                torch.cuda,
                {
                    "get_rng_state": lambda *device: torch.get_rng_state(),
                    "set_rng_state": lambda *given: None,
                },
            ),
            (CudaInterface, of_the_interface | {"is_bf16_supported": staticmethod(lambda **options: True)}),
            (CudaInterface.Worker, of_the_interface),
            (FakeTensor, {name: _without_a_device_guard(name) for name in _GUARDED}),
            (scheduler, {"has_triton": lambda: True}),
            (_triton, {"triton_hash_with_backend": lambda: model.name}),
            (compile_fx, {"get_cuda_device_context": lambda graph: ExitStack()}),
        ):
            stack.enter_context(patched(owner, **replacements))
        yield
