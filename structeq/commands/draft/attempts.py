"""Tracing a reference, writing its draft, and proving the draft before anyone sees it."""

from __future__ import annotations

import contextlib
import dataclasses
import tempfile
from collections.abc import Iterator
from pathlib import Path

from torch.nn.attention import SDPBackend, sdpa_kernel

from structeq.commands.draft.names import labels_watched
from structeq.commands.draft.sizes import FACTOR, Size, is_explained
from structeq.commands.draft.writer import Writer
from structeq.errors import CaptureError, InternalError, LoadError, ProgramError, StructeqError
from structeq.frontends.tracer import Tracer
from structeq.gpu.cuda import Gpu
from structeq.ir.scans import without_scans
from structeq.options import Options
from structeq.pipeline import compare_pair
from structeq.pipeline.capturing import on_a_suitable_device
from structeq.programs.loading import FilePair
from structeq.report import Report
from structeq.runtime import progress


@dataclasses.dataclass(frozen=True)
class _Style:
    opens_attention: bool  # writes it as matrix products, where the reference calls the fused kernel
    is_literal: bool  # calls ATen's kernels throughout


def verified_draft(pair: FilePair, options: Options) -> str:
    """The most readable draft of the pair's reference that is proved, and is as precise."""
    reports: dict[str, Report] = {}
    for style in (_Style(True, False), _Style(False, False), _Style(False, True)):
        for text, sizes in _drafts(pair, options, style):
            progress.report("proving the draft")
            if text not in reports:
                with contextlib.suppress(*_errors_tolerated(style, sizes)):
                    reports[text] = _report_on(text, pair, options, sizes)
            if text in reports and reports[text].passed:
                return text
    progress.report("proving the draft")  # which may have used up the time
    for text, report in reports.items():
        if report.verdict == "equivalent":
            return text
    raise InternalError(f"the draft could not be proved, so none was written:\n\n{[*reports.values()][-1]}")


def _drafts(pair: FilePair, options: Options, style: _Style) -> Iterator[tuple[str, list[Size]]]:
    """With the sizes that each reads from its inputs."""
    progress.report("writing a draft")
    writer, source = _writer(pair, options, style), pair.paths["reference"].name
    if sizes := list(_free_sizes(pair, options, style, writer)):
        yield writer.text(source, sizes), sizes
    yield writer.text(source, []), []


def _free_sizes(pair: FilePair, options: Options, style: _Style, writer: Writer) -> Iterator[Size]:
    """The reference's constants that are lengths of its inputs, and change nothing but numbers in the two passes."""
    axes = [(code, axis, length) for code, v in writer.inputs.items() for axis, length in enumerate(v.meta.shape)]
    for name in pair.sizes_of_inputs:
        value = pair.own_constants[name]
        if not any(length == value for _, _, length in axes):
            continue
        try:
            other = _writer(pair.with_overrides({name: FACTOR * value}), options, style)
        except StructeqError:
            continue
        if other.setup == writer.setup and other.inputs.keys() == writer.inputs.keys():
            for code, axis, length in axes:
                size = Size(name, value, f"{code}.shape[{axis}]", [line.text for line in other.lines])
                is_its_source = length == value and other.inputs[code].meta.shape[axis : axis + 1] == (FACTOR * value,)
                if is_its_source and is_explained(size, writer.lines):
                    yield size
                    break


def _report_on(text: str, pair: FilePair, options: Options, sizes: list[Size]) -> Report:
    """A draft that reads its sizes must be proved at others too, to which it was not fitted."""
    strict = dataclasses.replace(options, strict_numerics=True, blames=False)
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder) / "draft.py").write_text(text, encoding="utf-8")
        drafted = pair.with_production(path)
        report = Report(compare_pair(drafted, strict))
        if sizes and report.verdict == "equivalent":
            doubled = drafted.with_overrides({size.constant: 2 * size.value for size in sizes})
            other = Report(compare_pair(doubled, dataclasses.replace(strict, replays=False)))
            return report if other.verdict == "equivalent" else other
    return report


def _errors_tolerated(style: _Style, sizes: list[Size]) -> tuple[type[Exception], ...]:
    """A Python function's arguments may differ from those of its ATen op, whose own call cannot fail."""
    return (StructeqError,) if sizes else () if style.is_literal else (ProgramError,)


def _writer(pair: FilePair, options: Options, style: _Style) -> Writer:
    def job(gpu: Gpu | None) -> Writer:
        (program, inputs), tracer = pair.reference(), Tracer(options)
        instance = tracer.build(program)
        signature = tracer.signature(instance, inputs)
        signature.loss_only = instance.form == "loss"
        attention = sdpa_kernel(SDPBackend.MATH) if style.opens_attention else contextlib.nullcontext()
        with attention, labels_watched() as labels:
            trace = tracer.trace(instance, signature)
        if instance.form != "autograd":
            raise LoadError(f"{program.name} has an explicit backward already", fix="give the autograd reference")
        if trace.graph.path_count > 1:
            raise CaptureError("the reference branches on data, and a draft has one path", fix="use torch.where")
        if trace.drifting_state:
            fix = "make it a persistent buffer"
            raise CaptureError(f"{trace.drifting_state[0]} changes at every call, and a draft keeps no state", fix=fix)
        trace.graph = without_scans(trace.graph)
        return Writer(trace, signature, labels, instance.module, style.is_literal)

    return on_a_suitable_device(pair, job)
