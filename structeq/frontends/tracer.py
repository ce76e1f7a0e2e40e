"""Tracing both programs against one set of variables."""

from __future__ import annotations

import ctypes
import itertools
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import replace
from typing import Any, TypeVar

import torch

from structeq.errors import CaptureError, Fault, ProgramError
from structeq.frontends.helion import TracedCalls
from structeq.gpu import host_tensors
from structeq.gpu.cuda import require_pretence
from structeq.hints import heard_by
from structeq.ir.assumptions import Assumption, Topic
from structeq.ir.graph import GENERATOR, Graph, History, Node, Variable, ancestors
from structeq.ir.ways import ORDINARY, Way
from structeq.options import Options
from structeq.programs.forms import definition_site
from structeq.programs.program import Inputs, Instance, Program
from structeq.programs.signature import Signature, Tensors, convert, expected_finals, final_name
from structeq.programs.snapshot import Snapshot
from structeq.programs.step import Outcome, StepAgain, run_step
from structeq.runtime.flex import Watcher
from structeq.runtime.patching import patched
from structeq.runtime.source import Site, is_installed
from structeq.tracing import alignment
from structeq.tracing.addresses import RAW_MEMORY_FIX
from structeq.tracing.bypasses import bypasses_closed, libraries_told_of_tracing, stand_ins
from structeq.tracing.code import Code, Namespace
from structeq.tracing.disguise import Disguise
from structeq.tracing.fused import References
from structeq.tracing.hidden import HiddenState, objects_unchanged
from structeq.tracing.kernel_use import KernelUse, Tuning
from structeq.tracing.marks import Marks
from structeq.tracing.memory import Memory
from structeq.tracing.pairing import pair_state
from structeq.tracing.paths import Explored, Path, explore, join
from structeq.tracing.pins import WorldWithPins
from structeq.tracing.ragged.conversions import sizes_kept_in
from structeq.tracing.recorder import Recorder
from structeq.tracing.schemas import NeedsData
from structeq.tracing.trace import Trace
from structeq.tracing.tunings import other_tunings
from structeq.tracing.usage import Usage, surprises, surprises_on_a_gpu
from structeq.tracing.variables import declare_signature
from structeq.tracing.world import zeros

T = TypeVar("T")

_RAW_MEMORY_ERRORS = ("its data is not allocated yet", "Cannot access data pointer")
_REPEATED = (ORDINARY, Way(has_gradients=False))  # the ways of calling after which hidden state is examined
_MAX_ALLOCATED = 1 << 28  # elements, for a constructor that has to run on real tensors


class Tracer:
    def __init__(self, options: Options) -> None:
        self._options = options
        self._recorder = Recorder(on_meeting_a_gpu=require_pretence)
        self._autotuners_groups: dict[object, Any] = {}
        self.world = WorldWithPins(self._recorder)
        self._setup_draws: dict[str, Node] = {}
        self._trained: dict[str, torch.Tensor] = {}  # fixed tensors that get gradients
        self._code: dict[Instance, Code] = {}
        self._way, self._tuning = ORDINARY, Tuning()
        self._facts: list[Node] = []  # that hold wherever the reference runs
        self._converting: dict[int, Namespace] = {}  # where `int` or `len` has met a size from data
        self.saw_kernels = self.saw_a_launch_fail = False
        self._signature: Signature

    @contextmanager
    def _recording(self, program: Program) -> Iterator[None]:
        recorder = self._recorder
        recorder.refusal = None
        with ExitStack() as stack:
            stack.enter_context(program.environment())
            stack.enter_context(program.compiler(Watcher(lambda tensor: recorder.read(tensor).varies, recorder.assume)))
            stack.enter_context(bypasses_closed(recorder))
            stack.callback(recorder.real_tensors.forget)
            stack.enter_context(recorder)
            stack.callback(recorder.skips.abandon)
            try:
                yield
            except ProgramError as error:
                if recorder.refusal is None and _is_about_raw_memory(error, recorder):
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
        self.world.enter("setup")
        self._recorder.elements_made, self._recorder.draws.nodes = 0, []
        try:
            with self._recording(program):
                made = make()
                if self._recorder.real_tensors.are_written:
                    raise CaptureError("a constructor writes to a tensor that existed before it")
                self._setup_draws |= {node.op.after: node for node in self._recorder.draws.nodes}
                return made
        except (CaptureError, ProgramError):
            if self._recorder.elements_made > _MAX_ALLOCATED:
                raise
        with program.environment():
            return make()

    @property
    def has_reached_the_backward(self) -> bool:
        return self._recorder.provenance.phase == "backward"

    @property
    def refusal_site(self) -> Site | None:
        return self._recorder.refusal_site

    def build(self, program: Program) -> Instance:
        if program.mesh is None:
            return self._set_up(program, lambda: program.build(self._options.evaluation_mode))
        from structeq.frontends.distributed.network import (
            Network,  # only now, since torch.distributed is slow to import
        )
        from structeq.frontends.distributed.tracing_ranks import TracedJob

        network = Network(self._recorder, program.mesh)
        ranks = [program.ranks[number] for number in program.mesh.traced]
        with network.connected():
            instances = list(map(self.build, ranks))
        with self._recording(program):
            network.settle()
            return TracedJob(program, instances, self._recorder, network)

    def signature(self, reference: Instance, inputs: Inputs) -> Signature:
        examples = self._set_up(reference.program, inputs.examples)
        with self._recording(reference.program):
            return declare_signature(self._recorder, reference, inputs, examples, self._options, self._setup_draws)

    def paired(self, production: Instance, signature: Signature) -> Signature:
        self.world.enter("setup")
        with self._recording(production.program):
            if production.program.hooks.convert_state_dict:
                _, state = convert(production, signature, {v: self.world.tensor_for(v) for v in signature.variables})
                return replace(signature, pairing=dict.fromkeys(state, ""))
            return pair_state(self._recorder, production, signature, self._setup_draws)

    def code_of(self, instance: Instance) -> Code:
        if instance not in self._code:
            with instance.program.environment():
                self._code[instance] = Code(instance)
        return self._code[instance]

    def trace(self, instance: Instance, signature: Signature, way: Way = ORDINARY) -> Trace:
        """A call's graph, with variants for later calls and for autotuning."""
        self._signature, self.world.loss_only = signature, signature.loss_only
        try:
            trace = self._trace_calls(instance, way)
        except StepAgain:
            trace = self._trace_calls(instance, way)
        for op, frame in instance.program.replaced_kernels():
            raise CaptureError(
                f"the {instance.program.role} replaces the kernel of {op}, below the level at which capture looks",
                where=frame.excerpt() if frame else None,
                fix="call the new kernel directly, or through an op of its own",
            )
        if instance.program.role == "reference":
            self._facts = trace.graph.facts if way == ORDINARY else self._facts
            for kernel, configurations in trace.kernels.configurations.items():
                if len(configurations) > 1:
                    choice = f"autotuning gives the reference's {kernel} {configurations[0]}"
                    trace.assumptions.append(Assumption(Topic.SURROUNDINGS, choice))
        elif way in _REPEATED or way.differentiated:  # these may launch other kernels
            self._add_tunings(trace, instance)
        if instance.program.mesh is not None:
            from structeq.frontends.distributed.joining import join_ranks

            join_ranks(trace, instance, self.world.leaf)
        trace.assumptions += trace.kernels.assumptions
        return trace

    def _add_tunings(self, trace: Trace, instance: Instance) -> None:
        tunings, assumptions = other_tunings(trace.kernels)
        for description, tuning in tunings.items():
            with patched(self, _tuning=tuning):
                other, _ = self._trace_paths(instance, trace.way)
            trace.variants.append(other.as_variant(description))
            trace.kernels.add(other.kernels)
        trace.assumptions += assumptions

    def _trace_calls(self, instance: Instance, way: Way) -> Trace:
        """Trace a call. If it leaves state behind, trace the next too, with that state unknown."""
        if way.calls > 1:
            return self._trace_later_call(instance, way, Path())
        trace, changers = self._trace_paths(instance, way)
        trace.changes_state = bool(changers)
        for earlier, reuses_tensors in itertools.product(changers, (False, True)):
            if not (reuses_tensors and instance.program.mesh is not None):
                later = self._trace_later_call(instance, replace(way, calls=2, reuses_tensors=reuses_tensors), earlier)
                trace.variants.append(later.as_variant())
                trace.drifting_state += later.drifting_state
                trace.learn_from(later)
        return trace

    def _trace_later_call(self, instance: Instance, way: Way, earlier: Path) -> Trace:
        later, _ = self._trace_paths(instance, way, earlier)
        if later.drifting_state and not way.alternates:
            with suppress(CaptureError, ProgramError):  # it reads what drifts, so that stays an obstacle
                later, _ = self._trace_paths(instance, way, earlier, later.drifting_state)
                _assume_records_raise_nothing(later)
        return later

    def _trace_paths(
        self, instance: Instance, way: Way, earlier: Path | None = None, drifting: Sequence[str] = ()
    ) -> tuple[Trace, list[Path]]:
        """All paths of one call, which may follow an earlier one, and those of them that change hidden state."""
        recorder, code = self._recorder, self.code_of(instance)
        paired = {*self._signature.pairing, *self._signature.moves}
        bound = paired if instance.program.role == "production" else self._signature.state

        def unreached() -> dict[str, Any]:
            """The globals of a file are all watched. Those of an object's module are watched where code names them."""
            return {} if instance.program.namespaces or instance.program.mesh else code.unreached()

        def snapshot() -> Snapshot:
            return Snapshot(dict(instance.roots()) | functions) if functions else instance.snapshot()

        def run_once(path: Path) -> Trace:
            with (
                self._recording(instance.program),
                disguise.worn(),
                sizes_kept_in(self._converting.values()),
                HiddenState(recorder, snapshot, lambda: instance.tensors_for(bound)) as hidden,
                objects_unchanged(recorder, self._signature),
            ):
                before, records = None, None
                if earlier is not None:
                    self._way, same_path = way.of_earlier_calls, Path(earlier.answers)
                    before = self._trace_call(instance, hidden, same_path).outcome
                    hidden.advance(before.given)
                    records = hidden.forget_values(drifting)
                self._way = way
                with heard_by(marks := Marks(recorder, is_production=instance.program.role == "production")):
                    trace = self._trace_call(instance, hidden, path, before)
                changed = hidden.advance(trace.outcome.given) if way.as_a_first_call in _REPEATED else []
                trace.drifting_state = [name for name in changed if not (records and records.accounts_for(name))]
                trace.needs |= recorder.usage.needs_for(hidden.memories)
                self._add_hints(trace, marks)
            return trace

        def run(path: Path) -> Trace:
            while True:
                try:
                    return run_once(path)
                except NeedsData as error:
                    if (namespace := error.converting) is None or id(namespace) in self._converting:
                        raise
                    self._converting[id(namespace)] = namespace
                    path.restart()

        disguise, functions, assumptions = Disguise(code, stand_ins()), unreached(), []
        explored = explore(run)
        if (wider := Disguise(code, stand_ins())).extent > disguise.extent or len(unreached()) > len(functions):
            disguise, functions = wider, unreached()
            explored = explore(run)
        if _branches_in_a_library(explored):
            answer = "torch.compiler.is_compiling() is true for libraries, and changes none of their results"
            assumptions.append(Assumption(Topic.SURROUNDINGS, answer))
            with libraries_told_of_tracing():
                explored = explore(run)
        trace = self._joined(explored)
        trace.assumptions += assumptions
        changers = [entry.path for entry in explored if entry.result and entry.result.drifting_state]
        drifted = (name for entry in explored if entry.result for name in entry.result.drifting_state)
        trace.drifting_state = list(drifted) if earlier else []
        return trace, changers

    def _add_hints(self, trace: Trace, marks: Marks) -> None:
        """What the readable functions of lemmas take on trust counts, and nothing else of what they do."""
        recorder, references = self._recorder, References(self._recorder)
        with (
            patched(recorder, history=History(), usage=Usage(), assumptions={}),
            references.installed() if marks.has_calls else nullcontext(),
            self.world.aside() if marks.has_calls else nullcontext(),
        ):
            trace.graph.hints = marks.hints()
            trace.assumptions += recorder.assumptions
        trace.references += references.used

    def _joined(self, explored: list[Explored[Trace]]) -> Trace:
        trace, *others = traces = [entry.result for entry in explored if entry.result is not None]
        if len(explored) > 1:
            if any(_outline(other.outcome) != _outline(trace.outcome) for other in others):
                raise CaptureError("what the program returns has a structure that depends on a branch on data")
            initials = {final_name(name): self._recorder.read(t) for name, t in trace.outcome.initials.items()}
            shapes = {name: node.meta for other in traces for name, node in other.graph.results.items()}
            graphs = [(entry.path, entry.result.graph if entry.result else None) for entry in explored]
            trace.graph = join(graphs, lambda name: initials.get(name) or zeros(shapes[name]))
        for other in others:
            trace.learn_from(other)
            trace.outcome.misfits |= other.outcome.misfits
            trace.outcome.left_out |= other.outcome.left_out
            trace.outcome.has_backward |= other.outcome.has_backward
        return trace

    def _trace_call(self, instance: Instance, hidden: HiddenState, path: Path, earlier: Outcome | None = None) -> Trace:
        recorder, references, way = self._recorder, References(self._recorder), self._way
        recorder.provenance.start_call(instance.modules())
        recorder.requirements, recorder.history, recorder.usage = [], History(), Usage()
        recorder.path, recorder.provenance.path, recorder.assumptions = path, path.number, {}
        recorder.addresses.start_call()
        recorder.start_shapes(self._facts if instance.program.role == "production" else [])
        midway: list[bool] = []
        self.world.before_backward = (lambda: midway.append(hidden.has_changed())) if way == ORDINARY else None
        with (
            references.installed(),
            self._kernels_caught(instance.program, references) as kernels,
            host_tensors.followed() as on_the_host,
        ):
            outcome = run_step(instance, self._signature, self.world, way, earlier)
        self.code_of(instance).add(recorder.provenance.functions.values())
        results = {name: recorder.read(t) for name, t in outcome.outputs.items() if isinstance(t, torch.Tensor)}
        variables = self._signature.named_variables
        for name, gradient in outcome.gradients.items():
            meta = variables[name].meta
            results[f"{name}.grad"] = zeros(meta) if gradient is None else recorder.read(gradient.to(meta.dtype))
        results |= {name: recorder.read(outcome.returned[name]) for name in outcome.misfits}
        results |= hidden.gradients(self._trained)
        results[GENERATOR] = self.world.generator
        finals = {name: recorder.read(tensor) for name, tensor in outcome.finals.items()}
        changed = {name for name, node in finals.items() if node is not recorder.read(outcome.initials[name])}
        results |= {final_name(name): finals[name] for name in finals if name in changed}
        graph = Graph(results, list(recorder.requirements))
        aliases = self._aliases(outcome, hidden.tensors)
        trace = Trace(graph, outcome, changed, aliases, list(references.used), recorder.history, kernels, way)
        sites = (node.site for node in recorder.history.nodes)
        trace.has_own_backward = any(site.stack and site.phase == "backward" and not site.derived for site in sites)
        trace.runs_functions = recorder.usage.is_in_a_function
        trace.keeps_state = any(midway)
        trace.needs = dict(recorder.usage.needs(outcome, recorder.window))
        trace.needs |= on_the_host.needs
        for need in (*surprises(outcome, recorder.window), *surprises_on_a_gpu(outcome, on_the_host)):
            trace.needs[f"{need}, after the call that begins"] = definition_site(instance)
        trace.asks_for_strides = recorder.usage.asks_for_a_gradients_strides
        trace.assumptions = [
            Assumption(Topic.OPAQUE, f"the value that {site.frame} asks for does not depend on what `empty` holds")
            for site in recorder.usage.values_from_empty
        ]
        trace.assumptions += recorder.assumptions
        return trace

    @contextmanager
    def _kernels_caught(self, program: Program, references: References) -> Iterator[KernelUse]:
        """Triton is optional, and a program that has not imported it has no kernel."""
        if "triton.runtime.jit" not in sys.modules:
            yield KernelUse()
            return
        from structeq.frontends.triton.interception import Launches

        launches = Launches(self._recorder, references, self._tuning, self._autotuners_groups)
        of_helion = TracedCalls(program.generated, self._recorder, references, self._tuning, launches.seen)
        try:
            with launches.caught(), of_helion.caught():
                yield launches.seen
        finally:
            self.saw_kernels |= launches.seen.were_launched
            self.saw_a_launch_fail |= launches.seen.has_failed

    def _aliases(self, outcome: Outcome, fixed: Tensors) -> set[tuple[str, str]]:
        sharing: dict[Memory, list[str]] = {}
        workspaces = {name: t for name, t in fixed.items() if (node := self._recorder.written_value(t)) and node.varies}
        for name, tensor in (workspaces | outcome.given | outcome.returned).items():
            if isinstance(tensor, torch.Tensor):
                sharing.setdefault(self._recorder.window(tensor).memory, []).append(name)
        pairs = (pair for names in sharing.values() for pair in itertools.pairwise(names))
        return {(first, second) for first, second in pairs if second in outcome.returned}

    def align(self, traces: tuple[Trace, Trace], production: Instance, signature: Signature) -> None:
        """Make both sides' graphs hold the same results."""
        recorder = self._recorder

        def converted(finals: alignment.Nodes, wanted: alignment.Nodes) -> alignment.Nodes:
            self.world.enter("convert")
            with self._recording(production.program), References(recorder).installed():
                values: Tensors = {name: recorder.tensor(node) for name, node in finals.items()}
                expected = expected_finals(production, signature, values)
                return {name: recorder.read(expected[name].to(like.meta.dtype)) for name, like in wanted.items()}

        alignment.add_missing_gradients(traces, self._trained)
        alignment.add_finals(traces, signature, production.program.hooks, recorder, self.world.leaf, converted)


def _is_about_raw_memory(error: ProgramError, recorder: Recorder) -> bool:
    rejects_an_address = recorder.addresses.were_taken and isinstance(error.__cause__, TypeError | ctypes.ArgumentError)
    return rejects_an_address or any(words in error.cause for words in _RAW_MEMORY_ERRORS)


def _assume_records_raise_nothing(trace: Trace) -> None:
    """An unknown counter may be any number, such as a count of 0 to divide by, that it never really is."""
    for requirement in list(trace.graph.requirements):
        variables = [node.op for node in ancestors([requirement]) if isinstance(node.op, Variable)]
        if variables and all(variable.kind == "stale" for variable in variables):
            text = f"{variables[0].name} never makes {requirement.site.frame} raise"
            trace.assumptions.append(Assumption(Topic.DOMAIN, text))
            kept = [other for other in trace.graph.requirements if other is not requirement]
            trace.graph = replace(trace.graph, requirements=kept)


def _branches_in_a_library(explored: list[Explored[Trace]]) -> bool:
    stacks = (node.site.stack for entry in explored for node, _ in entry.path.decisions)
    return sum(entry.error is None for entry in explored) > 1 and any(s and is_installed(s[0].file) for s in stacks)


def _outline(outcome: Outcome) -> dict[str, Any]:
    return {name: None if isinstance(value, torch.Tensor) else repr(value) for name, value in outcome.outputs.items()}
