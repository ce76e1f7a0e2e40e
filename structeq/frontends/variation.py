"""Which other ways of calling the programs could give another graph, and tracing those."""

from __future__ import annotations

import traceback
from typing import NamedTuple

from structeq.errors import CaptureError, Fault, LoadError, ProgramError, StructeqError
from structeq.frontends.tracer import Tracer
from structeq.ir.assumptions import Assumption, Topic
from structeq.ir.graph import Graph, Opaque, Variable, ancestors
from structeq.ir.numbering import Numbering
from structeq.ir.ways import Layout, Way
from structeq.programs.program import Instance
from structeq.programs.signature import Signature
from structeq.runtime.private import implementation_of
from structeq.runtime.questions import QUESTIONS
from structeq.runtime.source import Frame, is_users
from structeq.tracing.code import Code
from structeq.tracing.paths import was_raised_by_a_statement
from structeq.tracing.trace import Trace

_ABOUT_HISTORY = frozenset({"grad_fn", "is_leaf"})
_ABOUT_REQUIRES_GRAD = _ABOUT_HISTORY | {"requires_grad", "needs_input_grad"}
_ABOUT_GRAD_MODE = _ABOUT_REQUIRES_GRAD | {"is_grad_enabled", "register_hook", "retain_grad", "grad"}
_ABOUT_STORED_GRADIENTS = frozenset({"grad", "register_post_accumulate_grad_hook"})
_ABOUT_STORAGE = frozenset({"as_strided", "storage_offset", "untyped_storage"})
_CUSTOM_BACKWARDS = frozenset({"apply", "register_hook", "register_full_backward_hook", "save_for_backward"})
_LAYOUTS_OF_EVERY_CALLER = ("contiguous", "expanded")  # `.sum().backward()` gives the second
_RARER_LAYOUTS: dict[Layout, int] = {  # with the least number of axes at which each is new
    "strided": 1,
    "at an offset": 1,
    "sliced": 2,
    "expanded along the first axis": 2,
    "expanded along the last axis": 2,
    "sliced along the second axis": 3,
    "with the first two axes swapped": 3,
}
_MAX_ONE_BY_ONE = 6  # tensors to freeze, or outputs to leave without a gradient


class Subject(NamedTuple):
    instance: Instance
    trace: Trace  # of the ordinary call
    code: Code


class Variation:
    """Adds variants to both traces. The reference gets one only where its own code could tell the difference."""

    def __init__(
        self, tracer: Tracer, signature: Signature, reference: Subject, production: Subject, is_compiled: bool
    ) -> None:
        self._is_compiled = is_compiled
        self._tracer, self._signature, self._reference, self._production = tracer, signature, reference, production
        self._is_sharded = production.instance.program.mesh is not None
        self._numbering = Numbering()

    def trace_all(self) -> None:
        instance, trace, _ = self._production
        if instance.form != "loss":
            self._without_gradients()
        self._with_other_answers()
        for word, frame in self._production.code.own_questions(_ABOUT_HISTORY).items():
            self._assume(f"no input is the result of other ops under autograd: {frame} asks for `{word}`")
        if self._signature.forward_only:
            return
        if self._is_compiled:
            self._assume("requires_grad is as in the examples: for other flags, torch.compile makes other graphs")
        else:
            self._with_more_gradients()
        if not self._signature.cotangents:
            return
        if not self._is_compiled:
            self._with_frozen_tensors()
        if instance.form != "loss":
            self._with_other_forwards()
        if instance.uses_autograd and trace.has_own_backward:
            self._with_layouts()
            self._with_absent_gradients()
            self._with_earlier_gradients()
            if not self._is_sharded and not self._is_compiled:  # AOTAutograd may reuse what it saved, and then raises
                self._follow(Way(repeats_backward=True))

    # What each way is needed for.

    def _without_gradients(self) -> None:
        asks = self._reference.code.asks(_ABOUT_GRAD_MODE) or self._production.code.asks(_ABOUT_GRAD_MODE)
        if asks or (self._is_compiled and self._signature.cotangents):
            sides = self._reference.trace, self._production.trace
            if self._follow(Way(has_gradients=False), with_the_reference=True) and any(s.changes_state for s in sides):
                for has_gradients in (False, True):
                    self._follow(Way(has_gradients, calls=2, alternates=True), with_the_reference=True)

    def _with_other_answers(self) -> None:
        for name in self._production.code.own_questions(QUESTIONS):
            is_inference = name == "is_inference_mode_enabled" and self._production.instance.form != "loss"
            way = Way(question=name, has_gradients=not is_inference)
            self._follow(way, with_the_reference=is_inference or bool(self._reference.code.own_questions([name])))

    def _with_more_gradients(self) -> None:
        """Those that production's own backward computes, although no example asks for them."""
        kinds = ("input",) if self._is_sharded else ("input", "parameter")
        candidates = tuple(
            variable.name
            for variable in self._signature.variables
            if variable.kind in kinds
            and not variable.requires_grad
            and variable.name not in self._reference.trace.changed
            if variable.meta.dtype.is_floating_point and variable.meta.dtype.itemsize > 1
        )
        if not candidates or not self._may_have_own_backward():
            return
        way = Way(differentiated=candidates)
        try:
            reference, production = self._trace_both(way)
            computed = tuple(name for name in candidates if self._computes(production, name))
            if computed and computed != candidates:
                reference, production = self._trace_both(Way(differentiated=computed))
        except Fault as fault:
            raise Fault(f"when {way.description}, {fault.cause}", fault.site) from None
        except (CaptureError, ProgramError, LoadError) as error:
            if self._tracer.has_reached_the_backward and _is_a_slip(error):
                self._production.trace.failing_ways[way] = error
                return
            self._assume(
                f"requires_grad stays off for {', '.join(candidates[:8])}: with it, {_first_line(error.cause)}"
            )
            return
        if computed:
            self._add(self._reference, reference)
            self._add(self._production, production)

    def _may_have_own_backward(self) -> bool:
        instance, trace, code = self._production
        calls_ops = trace.references or any(isinstance(node.op, Opaque) for node in trace.graph.nodes)
        has_signs = calls_ops or trace.has_own_backward or trace.runs_functions
        return not instance.uses_autograd or bool(has_signs) or code.asks(_CUSTOM_BACKWARDS)

    def _trace_both(self, way: Way) -> tuple[Trace, Trace]:
        self._signature.further_cotangents.clear()
        return self._trace_reference(way), self._tracer.trace(self._production.instance, self._signature, way)

    def _computes(self, trace: Trace, name: str) -> bool:
        gradient = trace.graph.results.get(f"{name}.grad")
        if gradient is None or name in trace.outcome.left_out:
            return False
        read = ancestors([gradient], stop=lambda node: node.name in ("zeros_like", "new_zeros"))
        if not any(isinstance(node.op, Variable) for node in read):  # zeros stand for None
            return False
        sites = (node.site for node in ancestors([gradient]))
        is_own = any(site.stack and site.phase == "backward" and not site.derived for site in sites)
        return is_own or not self._production.instance.uses_autograd

    def _with_frozen_tensors(self) -> None:
        asks = self._production.code.asks(_ABOUT_REQUIRES_GRAD)
        if not asks and not self._production.trace.runs_functions:  # one gets no backward if no argument needs it
            return
        trained = [variable for variable in self._signature.variables if variable.requires_grad]
        inputs, weights = ([v.name for v in trained if (v.kind == "input") == side] for side in (True, False))
        weights = [] if self._is_sharded else weights
        names = [*inputs, *weights] if asks else []
        groups = [(name,) for name in names] + [tuple(other for other in names if other != name) for name in names]
        if len(names) > _MAX_ONE_BY_ONE:
            groups = []
            self._assume("requires_grad is on for all inputs or for none, and likewise for all parameters")
        for group in dict.fromkeys([*groups, tuple(inputs), tuple(weights) if asks else ()]):
            if 0 < len(group) < len(trained):
                self._follow(Way(frozen=group), with_the_reference=self._reference.code.asks(_ABOUT_REQUIRES_GRAD))

    def _with_other_forwards(self) -> None:
        if not self._production.trace.keeps_state:
            return
        if self._is_sharded:
            self._assume("each forward is followed by its backward before the next begins: it keeps state")
            return
        for way in (Way(other_forward="after"), Way(other_forward="before")):
            self._follow(way, with_the_reference=self._reference.trace.keeps_state)

    def _with_layouts(self) -> None:
        """Code that cannot see a gradient's strides fails on one of the first two or on none. Other code gets all."""
        shapes = [variable.meta.shape for variable in self._signature.cotangents.values()]
        rank = max(sum(size > 1 for size in shape) for shape in shapes)
        if not rank or self._signature.loss_only:
            return
        _, trace, code = self._production
        layouts: list[Layout] = ["expanded", "transposed"] if rank > 1 else ["expanded"]
        reads_memory = any(isinstance(node.op, Opaque) or node.site.in_kernel for node in trace.graph.nodes)
        are_alike = [self._is_as_usual(self._follow(Way(layout=layout))) for layout in layouts]
        if trace.asks_for_strides or code.own_questions(_ABOUT_STORAGE) or (reads_memory and not all(are_alike)):
            for layout, least_rank in _RARER_LAYOUTS.items():
                if rank >= least_rank:
                    self._follow(Way(layout=layout))

    def _is_as_usual(self, other: Trace | None) -> bool:
        if other is None or self._is_sharded:
            return True
        usual: Graph = self._tracer.world.narrowed(self._production.trace.graph, self._signature, other.way)
        return self._numbering.does_the_same(other.graph, usual)

    def _with_absent_gradients(self) -> None:
        names = list(self._signature.cotangents)
        if len(names) > _MAX_ONE_BY_ONE:
            self._assume(f"a gradient arrives at {names[0]} alone, or at all {len(names)} outputs")
            choices = [tuple(names[1:])]
        else:
            choices = [(name,) for name in names] + [tuple(other for other in names if other != n) for n in names]
        for absent in dict.fromkeys(choices):
            if 0 < len(absent) < len(names):
                self._follow(Way(absent=absent))

    def _with_earlier_gradients(self) -> None:
        if not self._production.code.asks(_ABOUT_STORED_GRADIENTS):
            return
        if self._is_sharded:
            self._assume("each `.grad` is None when a step begins")
        else:
            self._follow(Way(accumulates=True), with_the_reference=self._reference.code.asks(_ABOUT_STORED_GRADIENTS))

    # Tracing one.

    def _follow(self, way: Way, with_the_reference: bool = False) -> Trace | None:
        """None where a program does not run in that way."""
        instance, trace, _ = self._production
        try:
            theirs = self._trace_reference(way) if with_the_reference else None
        except ProgramError:  # so nothing is asked of production
            return None
        except CaptureError as error:
            trace.failing_ways[way] = error
            return None
        try:
            own = self._tracer.trace(instance, self._signature, way)
        except Fault as fault:
            raise Fault(f"when {way.description}, {fault.cause}", fault.site) from None
        except (CaptureError, ProgramError, LoadError) as error:
            if self._is_sharded and way.layout != "contiguous":  # what a backend does with such a tensor is up to it
                self._assume(f"no output gradient arrives {way.layout}: see {error.where}")
            elif way.layout not in _LAYOUTS_OF_EVERY_CALLER and (check := _own_check_behind(error)):
                self._assume(f"no output gradient arrives {way.layout}: the check at {check} rejects it")
                trace.rejected_layouts.add(way.layout)
            else:
                trace.failing_ways[way] = error
            return None
        if theirs is not None:
            self._add(self._reference, theirs)
        self._add(self._production, own)
        return own

    def _trace_reference(self, way: Way) -> Trace:
        for node in self._reference.trace.graph.nodes:
            if isinstance(node.op, Opaque) and node.op.implementation is not implementation_of(node.op.op):
                raise CaptureError(f"production defines {node.name} again, so the reference cannot be called any more")
        return self._tracer.trace(self._reference.instance, self._signature, way)

    def _add(self, side: Subject, other: Trace) -> None:
        side.trace.variants += [other.as_variant(), *other.variants]
        side.trace.learn_from(other)
        side.trace.drifting_state += [] if other.way.alternates else other.drifting_state

    def _assume(self, text: str) -> None:
        self._production.trace.assumptions.append(Assumption(Topic.CALLER, text))


def _is_a_slip(error: StructeqError) -> bool:
    """As opposed to a backward that says that there is none."""
    cause = error.__cause__
    if not isinstance(error, ProgramError) or cause is None or isinstance(cause, NotImplementedError):
        return False
    return not was_raised_by_a_statement(cause)


def _own_check_behind(error: StructeqError) -> Frame | None:
    """The `raise` or `assert` by which production itself refuses a call, as opposed to an op of torch's that fails."""
    cause = error.__cause__
    if not isinstance(error, ProgramError) or cause is None or not was_raised_by_a_statement(cause):
        return None
    last = traceback.extract_tb(cause.__traceback__)[-1]
    return Frame(last.filename, last.lineno or 0, last.name) if is_users(last.filename) else None


def _first_line(text: str) -> str:
    return text.partition("\n")[0]
