"""What a report says of `torch.compile`: how far it was followed, and at which stage things go wrong."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from structeq.errors import StructeqError
from structeq.frontends.compiled import Compilation
from structeq.gpu import models
from structeq.ir.assumptions import Assumption, Topic
from structeq.ir.findings import Compiled, Obstacle
from structeq.options import STAGES, Stage
from structeq.pipeline.verdict import Doubt
from structeq.report.result import Result

_WHAT: dict[Stage, str] = {
    "source": "production's source",
    "dynamo": "Dynamo's graph",
    "aot": "AOTAutograd's pair of graphs",
    "graph": "the graphs after Inductor's passes",
    "triton": "Inductor's Triton code",
}


def summary_of(compilation: Compilation) -> Compiled | None:
    if not compilation.backends:
        return None
    return Compiled(compilation.stages.reached, tuple(compilation.backends), compilation.stages.graphs)


def assumptions_about(compilation: Compilation) -> Iterator[Assumption]:
    stages = compilation.stages
    texts = [f"{frame.function} at {frame} ran eagerly: {why}" for frame, why in compilation.source_frames.items()]
    if stages.stage == "source":
        backends = compilation.backends
        texts += [
            f"torch.compile, with the backend {name}, changes no result: that code ran eagerly" for name in backends
        ]
    elif stages.reached not in (None, "triton", "source"):
        texts.append(f"what torch.compile makes of {_WHAT[stages.reached]} changes no result")
    texts += stages.shortfalls
    if stages.has_used_the_gpu:
        texts.append(
            f"Inductor compiles for an {models.current().name} what Dynamo and AOTAutograd traced for the CPU,"
            " and no result changes with CUDA graphs, or with what it chooses by timing or by counting registers"
        )
    if stages.has_draws:
        texts.append(
            "Inductor's own random numbers are as good as eager's: it was told to draw those (fallback_random)"
        )
    yield from (Assumption(Topic.UNREAD, text) for text in texts)
    for frame, why in compilation.eager_frames.items():
        yield Assumption(Topic.SURROUNDINGS, f"Dynamo leaves {frame.function} at {frame} uncompiled, as here: {why}")


def unchecked_compiler(compilation: Compilation, asked_for: Stage) -> Doubt | None:
    foreign = [name for name, is_torchs in compilation.backends.items() if not is_torchs]
    if foreign and compilation.stages.stage != asked_for:
        reason = f"a sharded production is compiled by the backend {foreign[0]}, and only its source was checked"
        return Doubt([Obstacle(reason, "accept that with --compiled-stage source, or use `structeq run`")])
    if compilation.eager_frames and not compilation.stages.graphs and not compilation.source_frames:
        frame, why = next(iter(compilation.eager_frames.items()))
        reason = f"torch.compile compiled nothing, and fell back to eager: {why}"
        return Doubt([Obstacle(reason, "check the source with --compiled-stage source", frame.excerpt())])
    return None


def try_earlier_stages(result: Result, compare: Callable[[Stage], Result]) -> None:
    """The verdict stays. The first stage that differs has the clearest lines, and the last that is proved is news."""
    assert result.compiled is not None
    last = result.compiled.stage
    earlier = STAGES[: STAGES.index(last or "aot")]
    try:
        if result.verdict == "different":
            _name_the_first_wrong_stage(result, earlier, compare)
        else:
            _name_the_last_proved_stage(result, earlier, compare)
    except StructeqError as error:
        result.hints.append(f"an earlier stage of torch.compile could not be compared: {error.cause}")


def _name_the_first_wrong_stage(result: Result, earlier: tuple[Stage, ...], compare: Callable[[Stage], Result]) -> None:
    assert result.compiled is not None
    wrong, before = _WHAT[result.compiled.stage] if result.compiled.stage else "what the backend returns", ""
    for stage in earlier:
        other = compare(stage)
        if other.verdict == "different":
            wrong, result.divergences, result.picture = _WHAT[stage], other.divergences, other.picture
            result.compiled = result.compiled._replace(differs_from=stage)
            break
        before = f", and {'is proved' if other.verdict == 'equivalent' else 'was not seen'} absent from {_WHAT[stage]}"
    else:
        result.compiled = result.compiled._replace(differs_from=result.compiled.stage or "backend")
    result.hints.insert(0, f"the difference first shows in {wrong}{before}")


def _name_the_last_proved_stage(result: Result, earlier: tuple[Stage, ...], compare: Callable[[Stage], Result]) -> None:
    proved = None
    for stage in earlier:
        if compare(stage).verdict != "equivalent":
            break
        proved = stage
    if proved:
        result.hints.insert(0, f"it is proved as far as {_WHAT[proved]}: stop there with --compiled-stage {proved}")
