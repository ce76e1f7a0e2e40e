"""The net under a proof: the real programs are run, in each way of calling, and must do what their graphs say."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

from structeq.diagnose.refute.footprint import can_evaluate
from structeq.diagnose.refute.replay import Departure, Replayer
from structeq.errors import NotReplayable, StructeqError
from structeq.gpu.cuda import Gpu
from structeq.ir.findings import Case, Divergence, Obstacle, Replay
from structeq.ir.graph import Opaque
from structeq.ir.mesh import MAX_REPLAYED_RANKS
from structeq.ir.ways import ORDINARY, Way
from structeq.options import Options
from structeq.pipeline.capturing import Capture, Pair, capture_pair, on_a_suitable_device
from structeq.pipeline.cases import first_case, other_cases, usual_case
from structeq.pipeline.refuting import search_for, shown_by
from structeq.pipeline.smaller_sizes import smaller_sizes
from structeq.pipeline.verdict import Difference, Doubt
from structeq.programs.loading import FilePair
from structeq.runtime.progress import report
from structeq.runtime.source import users_site

_MAX_ELEMENTS = 1 << 24  # in a graph's nodes


class Replayed(NamedTuple):
    replay: Replay
    objection: Difference | Doubt | None = None
    needs_smaller_sizes: bool = False


def replayed(capture: Capture, gpu: Gpu | None, options: Options) -> Replayed:
    report("running the real programs")
    if obstacle := capture.obstacle_to_running:
        return Replayed(Replay(limitation=obstacle))
    if (mesh := capture.programs[1].mesh) is not None and mesh.size > MAX_REPLAYED_RANKS:
        return Replayed(Replay(limitation=f"the mesh has more than {MAX_REPLAYED_RANKS} ranks"))
    first = first_case(capture)
    if not can_evaluate(first.reference, first.production, limit=_MAX_ELEMENTS):
        return Replayed(Replay(limitation="the programs are too large to run here"), needs_smaller_sizes=True)
    replayer, ways = Replayer(capture.runnable_programs, capture.signature), list[str]()
    limitation = capture.stand_ins(on_a_gpu=gpu is not None)
    for case in {case.way: case for case in _cases(capture)}.values():
        try:
            departure = replayer.hold(case)
        except NotReplayable as error:
            if case.way == ORDINARY:
                return Replayed(Replay(limitation=error.cause), needs_smaller_sizes=capture.tracer.saw_kernels)
            continue
        if departure is not None and departure.error is not None and case.way.may_raise:
            continue
        if departure is not None and departure.error is not None and _may_lack_a_gpu(capture, gpu):
            limitation = f"on the CPU, {departure.error.cause.splitlines()[0]}"
            break
        ways += [part.description or "an ordinary call" for part in _parts(case.way)]
        if departure is not None:
            objection = _objection(_simplest(departure, capture, replayer), capture, gpu, options)
            return Replayed(Replay(tuple(ways), limitation=limitation), objection)
    return Replayed(Replay(tuple(ways), limitation=limitation))


def replayed_at_smaller_sizes(pair: Pair, options: Options, at_full_size: Replayed) -> Replayed:
    """A departure there leaves the verdict open: it shows that capture misreads the program."""
    if not isinstance(pair, FilePair) or not (sizes := smaller_sizes(pair.constants)):
        return at_full_size
    smaller, flags = pair.with_overrides(sizes), " ".join(f"--set {name}={size}" for name, size in sizes.items())

    def job(gpu: Gpu | None) -> Replayed:
        capture = capture_pair(smaller, options, max_elements=_MAX_ELEMENTS)
        if capture.failure is not None:
            raise capture.failure
        return replayed(capture, gpu, options)

    try:
        replay, objection, _ = on_a_suitable_device(smaller, job, options.gpu)
    except StructeqError as error:
        reason = f"{at_full_size.replay.limitation}, and with {flags}, {error.cause.splitlines()[0]}"
        return Replayed(Replay(limitation=reason))
    if objection is not None:
        reason = "at smaller sizes, a program does not do what its captured graph says"
        objection = Doubt([Obstacle(reason, f"compare with {flags}")])
    return Replayed(dataclasses.replace(replay, sizes=sizes if replay.ways else {}), objection)


def _cases(capture: Capture) -> Iterator[Case]:
    """Those whose graphs are their own, and the usual graphs for all other ways of calling."""
    assert capture.traces is not None
    reference, production = capture.traces
    own = [case for case in other_cases(capture) if case.way.calls == 1 and not case.way.choice]
    own = [case for case in own if not case.way.is_optional and not case.way.question]
    yield first_case(capture)
    yield from {case.way: case for case in reversed(own)}.values()
    settled = {case.way for case in own} | production.failing_ways.keys()
    if capture.instances[1].form != "loss" and Way(has_gradients=False) not in settled:
        yield usual_case(capture, Way(has_gradients=False))
    repeats = not any(variant.way.calls > 1 for variant in reference.variants)
    if capture.programs[1].mesh is not None:  # its ranks hold the tensors of one call at a time
        if repeats:
            yield usual_case(capture, Way(calls=2))
        return
    has_backward = bool(capture.signature.cotangents) and capture.instances[1].form != "loss"
    uses_autograd = has_backward and all(instance.uses_autograd for instance in capture.instances)
    yield usual_case(
        capture,
        Way(
            layout="sliced" if uses_autograd and "sliced" not in production.rejected_layouts else "contiguous",
            accumulates=uses_autograd and not any(variant.way.accumulates for variant in reference.variants),
            other_forward="after" if has_backward and not reference.keeps_state else "",
            calls=1 + repeats,
            reuses_tensors=repeats,
        ),
    )
    if uses_autograd and len(names := tuple(capture.signature.cotangents)) > 1 and Way(absent=names[1:]) not in settled:
        yield usual_case(capture, Way(absent=names[1:]))


def _parts(way: Way) -> list[Way]:
    """To save time, one run departs from the ordinary call in several respects. These do so in one each."""
    parts = [
        Way(calls=way.calls, reuses_tensors=way.reuses_tensors),
        Way(other_forward=way.other_forward),
        Way(accumulates=way.accumulates),
        dataclasses.replace(way.as_a_first_call, other_forward="", accumulates=False),
    ]
    return [part for part in parts if part != ORDINARY] or [ORDINARY]


def _simplest(departure: Departure, capture: Capture, replayer: Replayer) -> Departure:
    parts = _parts(departure.case.way)
    if len(parts) == 1:
        return departure
    for part in parts:
        try:
            if simpler := replayer.hold(usual_case(capture, part)):
                return simpler
        except NotReplayable:
            continue
    return departure


def _may_lack_a_gpu(capture: Capture, gpu: Gpu | None) -> bool:
    """Whether production may raise here only for want of its device."""
    assert capture.traces is not None
    trace = capture.traces[1]
    return gpu is not None or bool(trace.references) or any(isinstance(node.op, Opaque) for node in trace.graph.nodes)


def _objection(departure: Departure, capture: Capture, gpu: Gpu | None, options: Options) -> Difference | Doubt:
    assert capture.traces is not None
    case, has_references = departure.case, any(trace.references for trace in capture.traces)
    if departure.error is not None:
        site = users_site(departure.error.__cause__ or departure.error)
        problem = f"when {case.description}, {departure.error.cause}" if case.description else departure.error.cause
        return Difference([Divergence([], None, site, problem)])
    found = None if gpu or has_references else search_for(capture, options).by_running(case.way).counterexample
    if found is not None:
        return shown_by(found, case.description)
    deed = f"its {departure.result} is not what its captured graph gives"
    circumstances = f" and {case.description}" if case.description else ""
    side = "the reference" if departure.role == "reference" else "production"
    reason = f"when {side} really runs{circumstances}, {deed}"
    next_step = "look for code that takes another way on real tensors, such as a fallback after an exception"
    if has_references:
        next_step = "test the registered references against their kernels, with `structeq run --references`"
    return Doubt([Obstacle(reason, next_step)])
