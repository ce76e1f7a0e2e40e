"""Tracing both programs against one set of variables."""

from __future__ import annotations

import dataclasses
import itertools
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

import torch

from structeq.core import private
from structeq.core.assumptions import Assumption, Topic
from structeq.core.cuda import require_pretence
from structeq.core.graph import GENERATOR, Graph, History, Meta, Node, Variable, ancestors
from structeq.core.options import Options
from structeq.core.patching import patched
from structeq.core.patterns import matches_any
from structeq.core.program import Inputs, Instance, Program
from structeq.core.source import Phase, Site, is_installed
from structeq.core.step import (
    Layout,
    Outcome,
    Signature,
    Tensors,
    convert,
    expected_finals,
    final_name,
    run_step,
    with_layout,
)
from structeq.errors import CaptureError, Fault, ProgramError
from structeq.tracing.bypasses import bypasses_closed, libraries_told_of_tracing
from structeq.tracing.fused import References
from structeq.tracing.hidden import HiddenState, objects_unchanged
from structeq.tracing.launched import Kernels, Tuning
from structeq.tracing.memory import Memory
from structeq.tracing.paths import Explored, Path, explore, join
from structeq.tracing.recorder import RAW_MEMORY_FIX, Recorder
from structeq.tracing.trace import Trace
from structeq.tracing.tunings import other_tunings
from structeq.tracing.variables import declare_signature, pair_state

aten = torch.ops.aten
T = TypeVar("T")

_RAW_MEMORY_ERRORS = ("its data is not allocated yet", "Cannot access data pointer")
_MAX_ALLOCATED = 1 << 28  # elements, for a constructor that has to run on real tensors


class Tracer:
    """Also the `World` in which traced steps run."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self._recorder = Recorder(on_meeting_a_gpu=require_pretence)
        self._leaves: dict[Variable, Node] = {}
        self._trained: dict[str, torch.Tensor] = {}  # fixed tensors that get gradients
        self._layout: Layout = "contiguous"
        self._tuning = Tuning()
        self.saw_kernels = False
        self._signature: Signature
        self._generator: Node

    @contextmanager
    def _recording(self, program: Program) -> Iterator[None]:
        recorder = self._recorder
        recorder.refusal = None
        with ExitStack() as stack:
            stack.enter_context(program.environment())
            stack.enter_context(private.eager_compiler())
            stack.enter_context(bypasses_closed(recorder))
            stack.callback(recorder.forget_real_tensors)
            stack.enter_context(recorder)
            try:
                yield
            except ProgramError as error:
                if recorder.refusal is None and any(words in error.cause for words in _RAW_MEMORY_ERRORS):
                    message = "compiled code reads a tensor's memory directly, which capture cannot see"
                    raise CaptureError(message, where=error.where, fix=RAW_MEMORY_FIX) from None
                if recorder.refusal is None:
                    raise
            except Fault as fault:
                recorder.refusal = fault
            if isinstance(recorder.refusal, Fault) and recorder.path.decisions:  # no input may take this path
                raise CaptureError(
                    f"on one side of a branch on data, {recorder.refusal.cause}", where=recorder.refusal.where
                )
            if recorder.refusal is not None:
                raise recorder.refusal

    def _set_up(self, program: Program, make: Callable[[], T]) -> T:
        """Run a constructor without allocating. One that cannot be traced runs for real, if it is small."""
        self.enter("setup")
        self._recorder.elements_made = 0
        try:
            with self._recording(program):
                made = make()
                if self._recorder.has_written_real_tensors:
                    raise CaptureError("a constructor writes to a tensor that existed before it")
                return made
        except (CaptureError, ProgramError):
            if self._recorder.elements_made > _MAX_ALLOCATED:
                raise
        with program.environment():
            return make()

    @property
    def refusal_site(self) -> Site | None:
        return self._recorder.refusal_site

    def build(self, program: Program) -> Instance:
        if program.mesh is None:
            return self._set_up(program, lambda: program.build(self._options.evaluation_mode))
        from structeq.tracing.sharding.job import Job  # only now, since torch.distributed is slow to import
        from structeq.tracing.sharding.network import Network

        network = Network(self._recorder, program.mesh)
        with network.connected():
            instances = [self.build(rank) for rank in program.ranks]
        with self._recording(program):
            network.settle()
            return Job(program, instances, self, self._recorder, network, lambda: self._layout)

    def signature(self, reference: Instance, inputs: Inputs) -> Signature:
        examples = self._set_up(reference.program, inputs.examples)
        with self._recording(reference.program):
            return declare_signature(self._recorder, reference, examples, inputs.ranges, self._options)

    def paired(self, production: Instance, signature: Signature) -> Signature:
        self.enter("setup")
        with self._recording(production.program):
            if production.program.hooks.convert_state_dict:
                _, state = convert(production, signature, {v: self.tensor_for(v) for v in signature.variables})
                return dataclasses.replace(signature, pairing=dict.fromkeys(state, ""))
            return pair_state(self._recorder, production, signature)

    def trace(self, instance: Instance, signature: Signature) -> Trace:
        """The first call's graph, and the variants that production's code makes necessary."""
        self._signature = signature
        trace = self._trace_calls(instance, "contiguous")
        for op, frame in instance.program.replaced_kernels():
            raise CaptureError(
                f"the {instance.program.role} replaces the kernel of {op}, below the level at which capture looks",
                where=frame.excerpt() if frame else None,
                fix="call the new kernel directly, or through an op of its own",
            )
        if instance.program.role == "production":
            self._add_tunings(trace, instance)
            self._add_layouts(trace, instance)
        else:
            tuned = trace.kernels.configurations.items()
            trace.assumptions += [
                Assumption(Topic.SURROUNDINGS, f"autotuning gives the reference's {k} {own[0]}")
                for k, own in tuned
                if len(own) > 1
            ]
        if instance.program.mesh is not None:
            from structeq.tracing.sharding.joining import join_ranks

            join_ranks(trace, instance)
        trace.assumptions += trace.kernels.assumptions
        return trace

    def _add_layouts(self, trace: Trace, instance: Instance) -> None:
        is_sharded = instance.program.mesh is not None
        sites = (node.site for node in (trace.history.nodes if is_sharded else trace.graph.nodes))
        runs_own_backward = any(site.stack and site.phase == "backward" and not site.derived for site in sites)
        for layout in _other_layouts(self._signature) if instance.uses_autograd and runs_own_backward else ():
            try:
                other = self._trace_calls(instance, layout)
            except Fault as fault:
                raise Fault(f"when output gradients arrive {layout}, {fault.cause}", fault.site) from None
            except (CaptureError, ProgramError) as error:
                if is_sharded:  # what a backend does with such a tensor is up to it
                    trace.assumptions.append(
                        Assumption(Topic.CALLER, f"no output gradient arrives {layout}: see {error.where}")
                    )
                elif isinstance(error, ProgramError):
                    trace.failing_layouts[layout] = error
                else:
                    raise
            else:
                trace.variants.append(other.as_variant(f"output gradients arrive {layout}", layout))

    def _add_tunings(self, trace: Trace, instance: Instance) -> None:
        tunings, assumptions = other_tunings(trace.kernels)
        for description, tuning in tunings.items():
            with patched(self, _tuning=tuning):
                other = self._trace_calls(instance, "contiguous")
            trace.variants.append(other.as_variant(description))
            trace.kernels.add(other.kernels)
        trace.assumptions += assumptions

    def _trace_calls(self, instance: Instance, layout: Layout) -> Trace:
        """Trace a call. If it leaves state behind, trace the next too, with that state unknown."""
        self._layout = layout
        trace, changers = self._trace_paths(instance, None)
        for earlier in changers if layout == "contiguous" else ():
            later, _ = self._trace_paths(instance, earlier)
            trace.variants.append(later.as_variant("a later call", calls=2))
            trace.drifting_state += later.drifting_state
            trace.changed |= later.changed
        return trace

    def _trace_paths(self, instance: Instance, earlier: Path | None) -> tuple[Trace, list[Path]]:
        """All paths of one call, which may follow an earlier one, and those of them that change hidden state."""
        recorder = self._recorder
        bound = self._signature.pairing if instance.program.role == "production" else self._signature.state

        def run(path: Path) -> Trace:
            with (
                self._recording(instance.program),
                HiddenState(recorder, instance.snapshot, lambda: instance.tensors_for(bound)) as hidden,
                objects_unchanged(recorder, self._signature),
            ):
                if earlier is not None:
                    self._trace_call(instance, hidden, Path([answer for _, answer in earlier.decisions]))
                    hidden.advance()
                    hidden.forget_values()
                trace = self._trace_call(instance, hidden, path)
                trace.drifting_state = hidden.advance()
            return trace

        explored, assumptions = explore(run), []
        if _branches_in_a_library(explored):
            answer = "torch.compiler.is_compiling() is true for libraries, and changes none of their results"
            assumptions.append(Assumption(Topic.SURROUNDINGS, answer))
            with libraries_told_of_tracing():
                explored = explore(run)
        traces = [entry.result for entry in explored if entry.result is not None]
        changers = [entry.path for entry in explored if entry.result and entry.result.drifting_state]
        trace = traces[0]
        trace.assumptions += assumptions
        if len(explored) > 1:
            if any(_outline(other.outcome) != _outline(trace.outcome) for other in traces):
                raise CaptureError("what the program returns has a structure that depends on a branch on data")
            initials = {final_name(name): recorder.read(tensor) for name, tensor in trace.outcome.initials.items()}
            shapes = {name: node.meta for other in traces for name, node in other.graph.results.items()}
            graphs = [(entry.path, entry.result.graph if entry.result else None) for entry in explored]
            trace.graph = join(graphs, lambda name: initials.get(name) or zeros(shapes[name]))
        for other in traces[1:]:
            trace.changed |= other.changed
            trace.aliases |= other.aliases
            trace.references += other.references
            trace.kernels.add(other.kernels)
            trace.outcome.misfits |= other.outcome.misfits
            trace.outcome.has_backward |= other.outcome.has_backward
        trace.drifting_state = [name for other in traces for name in other.drifting_state] if earlier else []
        return trace, changers

    def _trace_call(self, instance: Instance, hidden: HiddenState, path: Path) -> Trace:
        recorder, references = self._recorder, References(self._recorder)
        recorder.provenance.name_modules(instance.modules())
        recorder.requirements, recorder.history = [], History()
        recorder.path, recorder.provenance.path = path, path.number
        with references.installed(), self._kernels_caught(references) as kernels:
            outcome = run_step(instance, self._signature, self)
        results = {name: recorder.read(t) for name, t in outcome.outputs.items() if isinstance(t, torch.Tensor)}
        for name, gradient in outcome.gradients.items():
            meta = self._signature.named_variables[name].meta
            results[f"{name}.grad"] = zeros(meta) if gradient is None else recorder.read(gradient.to(meta.dtype))
        results |= {name: recorder.read(outcome.returned[name]) for name in outcome.misfits}
        results |= hidden.gradients(self._trained)
        results[GENERATOR] = self._generator
        finals = {name: recorder.read(tensor) for name, tensor in outcome.finals.items()}
        changed = {name for name, node in finals.items() if node is not recorder.read(outcome.initials[name])}
        results |= {final_name(name): finals[name] for name in finals if name in changed}
        graph = Graph(results, list(recorder.requirements))
        aliases = self._aliases(outcome, hidden.tensors)
        return Trace(graph, outcome, changed, aliases, list(references.used), recorder.history, kernels)

    @contextmanager
    def _kernels_caught(self, references: References) -> Iterator[Kernels]:
        """Triton is optional, and a program that has not imported it has no kernel."""
        if "triton.runtime.jit" not in sys.modules:
            yield Kernels()
            return
        from structeq.tracing.kernels.launches import Launches

        launches = Launches(self._recorder, references, self._tuning)
        try:
            with launches.caught():
                yield launches.seen
        finally:
            self.saw_kernels |= launches.seen.were_launched

    def _aliases(self, outcome: Outcome, fixed: Tensors) -> set[tuple[str, str]]:
        sharing: dict[Memory, list[str]] = {}
        workspaces = {name: t for name, t in fixed.items() if (node := self._recorder.written_value(t)) and node.varies}
        for name, tensor in (workspaces | outcome.given | outcome.returned).items():
            if isinstance(tensor, torch.Tensor):
                sharing.setdefault(self._recorder.window(tensor).memory, []).append(name)
        pairs = (pair for names in sharing.values() for pair in itertools.pairwise(names))
        return {(first, second) for first, second in pairs if second in outcome.returned}

    def align(self, reference: Trace, production: Trace, instance: Instance) -> None:
        """Make both sides' graphs hold the same final values, in production's layout."""
        signature, recorder = self._signature, self._recorder
        initials = {name: recorder.read(tensor) for name, tensor in production.outcome.initials.items()}
        written = {signature.named_variables[name] for name in reference.changed}
        sources = {name: {n.op for n in ancestors([node])} for name, node in initials.items()} if written else {}
        affected = [name for name in sources if written & sources[name]]
        overwritten = [name for name in production.changed if not matches_any(name, instance.program.hooks.donated)]
        compared = [name for name in initials if name in affected or name in overwritten]
        lost = {v.name: self.leaf(v) for v in signature.variables if v in written.difference(*sources.values())}

        calls = [*reference.every_call, *production.every_call]
        for name in (f"{name}.grad" for name in self._trained):  # one that a program leaves out is zero
            for meta in [call.graph.results[name].meta for call in calls if name in call.graph.results][:1]:
                for call in (call for call in calls if name not in call.graph.results):
                    results = call.graph.results | {name: zeros(meta)}
                    call.graph = Graph(results, call.graph.requirements, call.graph.path_count)
        for variant in production.every_call:
            own = _split_off_finals(variant.graph)
            finals = {name: own.get(name, initials[name]) for name in compared} | lost
            variant.graph = _with_finals(variant.graph, finals)
        for variant in reference.every_call:
            own = _split_off_finals(variant.graph)
            finals = {name: initials[name] for name in compared} | {name: own.get(name, lost[name]) for name in lost}
            if affected:
                self.enter("convert")
                with self._recording(instance.program), References(recorder).installed():
                    given = {name: recorder.read(tensor) for name, tensor in reference.outcome.initials.items()}
                    values: Tensors = {name: recorder.tensor(own.get(name, node)) for name, node in given.items()}
                    expected = expected_finals(instance, signature, values)
                    finals |= {name: recorder.read(expected[name].to(initials[name].meta.dtype)) for name in affected}
            variant.graph = _with_finals(variant.graph, finals)

    def with_expanded_cotangents(self, graph: Graph) -> Graph:
        """The graph for output gradients that are one value throughout, as those of `output.sum()` are."""
        replacements = {}
        for variable in self._signature.cotangents.values():
            leaf, meta = self.leaf(variable), variable.meta
            if meta.numel > 1:
                corner = Node(aten.as_strided.default, (leaf, [], [], 0), {}, Meta((), (), 0, meta.dtype), Site())
                replacements[leaf] = Node(aten.expand.default, (corner, list(meta.shape)), {}, meta, Site())
        return graph.replacing(replacements)

    def leaf(self, variable: Variable) -> Node:
        if variable not in self._leaves:
            self._leaves[variable] = Node(variable, (), {}, variable.meta, Site())
        return self._leaves[variable]

    # The `World` protocol.

    def tensor_for(self, variable: Variable) -> torch.Tensor:
        node, meta = self.leaf(variable), variable.meta
        if not meta.is_expanded:
            return self._recorder.tensor(node)
        tensor: torch.Tensor = self._recorder.tensor(node, Meta.contiguous(meta.shape, meta.dtype))
        corner = tensor[tuple(slice(None) if stride else slice(1) for stride in meta.strides)]
        return self.copy(corner.contiguous().expand(meta.shape))

    def cotangent_for(self, variable: Variable) -> torch.Tensor:
        if self._signature.loss_only:
            return torch.ones(variable.meta.shape, dtype=variable.meta.dtype)
        return with_layout(self.tensor_for(variable), self._layout)

    def copy(self, tensor: torch.Tensor) -> torch.Tensor:
        return self._recorder.tensor(self._recorder.read(tensor), Meta.of(tensor)._replace(offset=0))

    def assign(self, tensor: torch.Tensor, value: torch.Tensor) -> None:
        self._recorder.write(tensor, self._recorder.read(value))
        tensor.grad = None

    def enter(self, phase: Phase) -> None:
        self._recorder.provenance.phase = phase
        self._recorder.leave_site()

    def before_call(self) -> None:
        self._recorder.draws.start_call()

    def after_call(self) -> None:
        draws = self._recorder.draws
        meta = Meta.contiguous([], torch.uint8)
        self._generator = Node(draws.position(), draws.nodes, {}, meta, draws.nodes[-1].site if draws.nodes else Site())


def _split_off_finals(graph: Graph) -> dict[str, Node]:
    suffix = final_name("")
    return {name.removesuffix(suffix): node for name, node in graph.results.items() if name.endswith(suffix)}


def _with_finals(graph: Graph, finals: dict[str, Node]) -> Graph:
    results = {name: node for name, node in graph.results.items() if not name.endswith(final_name(""))}
    return Graph(
        results | {final_name(name): node for name, node in finals.items()}, graph.requirements, graph.path_count
    )


def zeros(meta: Meta) -> Node:
    return Node(aten.zeros.default, (list(meta.shape),), {"dtype": meta.dtype}, meta, Site(phase="backward"))


def _branches_in_a_library(explored: list[Explored[Trace]]) -> bool:
    stacks = (node.site.stack for entry in explored for node, _ in entry.path.decisions)
    return sum(entry.error is None for entry in explored) > 1 and any(s and is_installed(s[0].file) for s in stacks)


def _outline(outcome: Outcome) -> dict[str, Any]:
    return {name: None if isinstance(value, torch.Tensor) else repr(value) for name, value in outcome.outputs.items()}


def _other_layouts(signature: Signature) -> list[Layout]:
    axes = [sum(size > 1 for size in variable.meta.shape) for variable in signature.cotangents.values()]
    layouts: list[Layout] = ["expanded", "transposed"]
    return layouts[: max(axes, default=0)]
