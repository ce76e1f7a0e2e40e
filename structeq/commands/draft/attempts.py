"""Tracing a reference, writing its draft, and proving the draft before anyone sees it."""

from __future__ import annotations

import contextlib
import dataclasses
import tempfile
from pathlib import Path

from torch.nn.attention import SDPBackend, sdpa_kernel

from structeq.commands.draft.names import labels_watched
from structeq.commands.draft.writer import Writer
from structeq.errors import CaptureError, InternalError, LoadError, ProgramError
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
    strict = dataclasses.replace(options, strict_numerics=True)
    reports: dict[str, Report] = {}
    for style in (_Style(True, False), _Style(False, False), _Style(False, True)):
        progress.report("writing a draft")
        text = _drafted(pair, options, style)
        progress.report("proving the draft")
        if text not in reports:
            with tempfile.TemporaryDirectory() as folder, contextlib.suppress(*_errors_tolerated(style)):
                (path := Path(folder) / "draft.py").write_text(text, encoding="utf-8")
                reports[text] = Report(compare_pair(pair.with_production(path), strict))
        if text in reports and reports[text].passed:
            return text
    progress.report("proving the draft")  # which may have used up the time
    for text, report in reports.items():
        if report.verdict == "equivalent":
            return text
    raise InternalError(f"the draft could not be proved, so none was written:\n\n{[*reports.values()][-1]}")


def _errors_tolerated(style: _Style) -> tuple[type[Exception], ...]:
    """A Python function's arguments may differ from those of its ATen op, whose own call cannot fail."""
    return () if style.is_literal else (ProgramError,)


def _drafted(pair: FilePair, options: Options, style: _Style) -> str:
    def job(gpu: Gpu | None) -> str:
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
        writer = Writer(trace, signature, labels, instance.module is not None, style.is_literal)
        return writer.text(pair.paths["reference"].name)

    return on_a_suitable_device(pair, job)
