"""Loading and tracing, in the order that keeps one file from changing the meaning of the other."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import TypeVar

from structeq.errors import CaptureError, NotReplayable, ProgramError, StructeqError
from structeq.frontends.compiled import Compilation
from structeq.frontends.tracer import Tracer
from structeq.frontends.variation import Subject, Variation
from structeq.gpu import libraries, models
from structeq.gpu.cuda import Gpu, asks_for_a_gpu, require_pretence
from structeq.ir.graph import Graph, Opaque
from structeq.ir.scans import without_scans
from structeq.normalise import Constants, NormalGraph, normalise
from structeq.options import Options
from structeq.pipeline.large_meshes import check_the_last_ranks, with_ranks_alike
from structeq.pipeline.surroundings import libraries_that_ask_for_the_device
from structeq.programs.loading import FilePair, ObjectPair
from structeq.programs.program import Instance, Program, Role
from structeq.programs.references import registrations
from structeq.programs.signature import Signature
from structeq.runtime import limits, private
from structeq.runtime.moving import moved
from structeq.runtime.patching import patched
from structeq.runtime.progress import has_deadline, report
from structeq.runtime.settings import preserved_settings
from structeq.runtime.source import Site
from structeq.tracing import Trace
from structeq.tracing.code import Code

Pair = FilePair | ObjectPair
T = TypeVar("T")
Failure = CaptureError | ProgramError


@dataclass
class Capture:
    tracer: Tracer
    signature: Signature
    instances: tuple[Instance, Instance]
    compilation: Compilation  # production's
    traces: tuple[Trace, Trace] | None
    failure: Failure | None  # why there are no traces
    failed_role: Role | None = None

    @property
    def programs(self) -> tuple[Program, Program]:
        return self.instances[0].program, self.instances[1].program

    @property
    def runs_here(self) -> bool:
        return self.programs[1].mesh is None and not self.tracer.saw_kernels

    @property
    def failure_site(self) -> Site | None:
        """Production's line that could not be captured, for want of a better place to blame."""
        return self.tracer.refusal_site if self.failed_role == "production" else None

    @property
    def runnable_programs(self) -> tuple[Program, Program]:
        return self.programs[0], runnable(self.programs[1])

    @property
    def obstacle_to_running(self) -> str:
        """Why a real run here would not go as it does on a GPU, if it would not."""
        if isinstance(self.failure, NotReplayable):
            return self.failure.cause
        return "a launch fails on a GPU, and would not in Triton's interpreter" if self.tracer.saw_a_launch_fail else ""

    def stand_ins(self, on_a_gpu: bool) -> str:
        """For parts of the programs, when they really run here."""
        parts = {
            "with the CPU's kernels": on_a_gpu,
            "with Triton's interpreter": self.tracer.saw_kernels,
            "with a thread for each rank": self.programs[1].mesh is not None,
            "without torch.compile": bool(self.compilation.backends) and not self.compilation.stages.graphs,
        }
        return " and ".join(words for words, applies in parts.items() if applies)

    @property
    def code(self) -> Code:
        """Production's."""
        return self.tracer.code_of(self.instances[1])


def runnable(program: Program) -> Program:
    if program.mesh is None:
        return program
    from structeq.frontends.distributed.running_ranks import RunnableProgram  # torch.distributed is slow to import

    return RunnableProgram.of(program)


def _attempt(job: Callable[[], Trace]) -> Trace | Failure:
    try:
        return job()
    except (CaptureError, ProgramError) as error:
        if asks_for_a_gpu(error):
            raise
        return error


def on_the_cpu(pair: Pair, job: Callable[[Gpu | None], T], is_patient: bool = False) -> T:
    with preserved_settings(), limits.enforced(not is_patient and not has_deadline()), pair.opened():
        return job(None)


def on_a_suitable_device(
    pair: Pair, job: Callable[[Gpu | None], T], model: str | None = None, is_patient: bool = False
) -> T:
    """Run the job as if on a GPU, where the user names a model, the source asks for one or the code turns out to."""
    if model is None and not (pair.is_for_gpu or pair.tensors_on_a_gpu() or libraries.process.starts_on_a_gpu):
        try:
            with patched(libraries.process, is_trying_the_cpu=True):
                return on_the_cpu(pair, job, is_patient)
        except libraries.WrittenForAGpu:
            raise libraries.NeedsANewProcess("a library is written for a GPU") from None
        except (CaptureError, ProgramError) as error:
            if not asks_for_a_gpu(error):
                raise
    return on_a_gpu(pair, job, model, is_patient)


def on_a_gpu(pair: Pair, job: Callable[[Gpu | None], T], model: str | None = None, is_patient: bool = False) -> T:
    gpu = Gpu()
    with (
        nullcontext() if model is None else models.chosen(model),
        preserved_settings(),
        moved(pair.tensors_on_a_gpu()),
        limits.enforced(not is_patient and not has_deadline()),
        pair.opened(),
        gpu.pretended(),
    ):
        return job(gpu)


def capture_pair(pair: Pair, options: Options, max_elements: int | None = None) -> Capture:
    """`max_elements` bounds the inputs and weights of a pair that is worth tracing."""
    capturer = Capturer(pair, options, max_elements)
    report("tracing production")
    return capturer.capture()


class Capturer:
    """Traces the reference, and then production as the pair has it at the time."""

    def __init__(self, pair: Pair, options: Options, max_elements: int | None = None) -> None:
        self._pair, self._stage, self._tracer = pair, options.compiled_stage, Tracer(options)
        program, inputs = pair.reference()
        self._reference = reference = self._tracer.build(program)
        self._signature = signature = self._tracer.signature(reference, inputs)
        if max_elements is not None and sum(variable.meta.numel for variable in signature.variables) > max_elements:
            raise CaptureError("they are still too large")
        signature.loss_only = pair.expects_loss_form or reference.form == "loss"
        report("tracing the reference")
        self._expected = _attempt(lambda: self._tracer.trace(reference, signature))
        self._known = len(registrations())  # with which the reference was traced

    def capture(self, in_all_ways: bool = True) -> Capture:
        """Of calling the programs. With the ordinary one alone, it can be done again."""
        apart = set[str]()
        while True:
            program = with_ranks_alike(self._pair.production(), apart)
            try:
                capture = self._with_production(program, in_all_ways)
            except StructeqError:
                if not (program.mesh and program.mesh.axes_asked_for()):
                    raise
            if not (program.mesh and (asked := program.mesh.axes_asked_for())):
                return capture
            apart |= asked

    def _with_production(self, program: Program, in_all_ways: bool) -> Capture:
        tracer, reference, signature, expected = self._tracer, self._reference, self._signature, self._expected
        compilation = Compilation(self._stage if program.mesh is None else "source")
        program = dataclasses.replace(program, compiler=compilation.running)
        production = tracer.build(program)
        if program.mesh and program.mesh.axes_asked_for():
            raise CaptureError("the ranks are not alike")
        loss_only = "loss" in (reference.form, production.form)
        if loss_only != signature.loss_only or _is_outdated(expected, self._known):
            signature = dataclasses.replace(signature, loss_only=loss_only, cotangents={})
            expected = _attempt(lambda: tracer.trace(reference, signature))
        elif isinstance(expected, Trace) and not in_all_ways:  # aligning it with production's changes it
            expected = dataclasses.replace(expected, variants=list(map(dataclasses.replace, expected.variants)))
        signature = tracer.paired(production, signature)

        def trace_production(theirs: Trace) -> Trace:
            own, code = tracer.trace(production, signature), tracer.code_of(production)
            if not in_all_ways:
                return own
            check_the_last_ranks(tracer, program, signature, own.graph)
            files, shared = (program.ranks or [program])[0].namespaces, reference.program.namespaces
            code.add_modules(file for file in files if not any(file is other for other in shared))
            if any("triton" in function.namespace for function in libraries_that_ask_for_the_device(code)):
                require_pretence()
            sides = Subject(reference, theirs, tracer.code_of(reference)), Subject(production, own, code)
            Variation(tracer, signature, *sides, is_compiled=compilation.stages.graphs > 0).trace_all()
            return own

        actual = _attempt(functools.partial(trace_production, expected)) if isinstance(expected, Trace) else expected
        if not isinstance(actual, Trace):
            role: Role = "reference" if actual is expected else "production"
            return Capture(tracer, signature, (reference, production), compilation, None, actual, role)
        assert isinstance(expected, Trace)
        tracer.align((expected, actual), production, signature)
        return Capture(tracer, signature, (reference, production), compilation, (expected, actual), None)


def _is_outdated(trace: Trace | Failure, known: int) -> bool:
    """Whether production's file registered a reference that the reference's trace could have used."""
    added = registrations()[known:]
    if not isinstance(trace, Trace):
        return bool(added)
    for entry in added:
        code = getattr(getattr(entry.target, "forward", entry.target), "__code__", None)
        if not private.overloads_of(entry.target) and (code is None or code.co_filename != entry.frame.file):
            return True
    called = {node.op for node in trace.graph.nodes if isinstance(node.op, Opaque)}
    targets = {op for entry in added for op in private.overloads_of(entry.target)}
    return any(call.op in targets and call.implementation is private.implementation_of(call.op) for call in called)


def capture_one(pair: Pair, options: Options) -> tuple[Graph, Signature]:
    """The graph of the pair's reference."""

    def job(gpu: Gpu | None) -> tuple[Graph, Signature]:
        (program, inputs), tracer = pair.reference(), Tracer(options)
        instance = tracer.build(program)
        signature = tracer.signature(instance, inputs)
        signature.loss_only = instance.form == "loss"
        return tracer.trace(instance, signature).graph, signature

    return on_a_suitable_device(pair, job, options.gpu)


def normal_form_of(pair: Pair, options: Options, is_production: bool) -> tuple[NormalGraph, Graph]:
    def production(gpu: Gpu | None) -> Graph:
        capture = capture_pair(pair, options)
        if capture.traces is None:
            assert capture.failure is not None
            raise capture.failure
        return capture.traces[1].graph

    graph = on_a_suitable_device(pair, production, options.gpu) if is_production else capture_one(pair, options)[0]
    graph = without_scans(graph)
    return normalise(graph, Constants()), graph
