"""The Python interface."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from structeq.commands import jobs
from structeq.commands.run import RunOptions, RunReport, run_pair
from structeq.commands.translate import Limits, Translation, translate_file
from structeq.commands.vary import checked_ranges, compare_over
from structeq.errors import InternalError, StructeqError
from structeq.ir.scans import without_scans
from structeq.options import Level, Options, Stage
from structeq.pipeline import capture_one, compare_pair
from structeq.programs.loading import FilePair, ObjectPair
from structeq.programs.loading.objects import checked_hooks
from structeq.programs.loading.sharded import checked_mesh
from structeq.programs.program import Bounds, Examples, Hooks
from structeq.programs.references import reference_for as reference_for
from structeq.report import Report
from structeq.report.saving import check_new_file, write_whole
from structeq.runtime.progress import limited
from structeq.tracing import to_graph_module
from structeq.workers import Allowance

PathLike = str | os.PathLike[str]
Arguments = Examples | Callable[[], Examples] | None


def compare(
    reference: Any,
    production: Any,
    inputs: Arguments = None,
    *,
    ranges: Mapping[str, Bounds] | None = None,
    pin: Sequence[str] = (),
    convert_inputs: Callable[..., Any] | None = None,
    convert_state_dict: Callable[[dict[str, torch.Tensor]], Mapping[str, torch.Tensor]] | None = None,
    convert_outputs: Callable[[Any], Any] | None = None,
    donated: Sequence[str] = (),
    mesh: Mapping[str, int] | None = None,
    placements: Mapping[str, Sequence[Any]] | None = None,
    level: Level = "algebraic",
    forward_only: bool = False,
    eval: bool = False,
    ignore_kinks: bool = False,
    strict_numerics: bool = False,
    timeout: float | None = None,
    gpu: str | None = None,
    compiled_stage: Stage = "triton",
) -> Report:
    """Compare two programs: functions, modules, GraphModules, ExportedPrograms, or objects with an explicit backward.

    `inputs` holds the reference's arguments, in a list or by name. It may be a function that returns them, in which
    case nothing is allocated, and may be left out for an exported reference. The other arguments mean what the names
    in a production file and the command's flags do.
    """
    __tracebackhide__ = True
    hooks = checked_hooks(convert_inputs, convert_state_dict, convert_outputs, donated)
    grid = None if mesh is None and placements is None else checked_mesh(mesh, placements or {})
    pair = ObjectPair(reference, production, inputs, hooks, ranges, grid)
    options = Options(
        level, forward_only, eval, ignore_kinks, strict_numerics, timeout, False, pin, gpu, compiled_stage
    )
    try:
        return Report(compare_pair(pair, options))
    except InternalError:
        raise
    except StructeqError as error:  # its words name the user's line, and our frames would bury them
        raise error.with_traceback(None) from error.__cause__


def compare_files(
    reference: PathLike,
    production: PathLike,
    *,
    with_files: Sequence[PathLike] = (),
    overrides: Mapping[str, Any] | None = None,
    level: Level = "algebraic",
    forward_only: bool = False,
    eval: bool = False,
    ignore_kinks: bool = False,
    strict_numerics: bool = False,
    timeout: float | None = None,
    untrusted: bool = False,
    memory: float | None = None,
    pin: Sequence[str] = (),
    gpu: str | None = None,
    compiled_stage: Stage = "triton",
    vary: Mapping[str, Sequence[int]] | None = None,
    fix: bool = True,
) -> Report:
    """Compare two files in a worker process, as `structeq compare` does.

    `with_files` is `--with`, and `overrides` is `--set`. `vary` maps names to `(low, high)` or `(low, high, step)`.
    `fix=False` is `--no-fix`.
    """
    options = Options(
        level,
        forward_only,
        eval,
        ignore_kinks,
        strict_numerics,
        timeout,
        untrusted,
        pin,
        gpu,
        compiled_stage,
        fixes=fix,
    )
    pair = _file_pair(reference, production, with_files, overrides)
    return compare_over(pair, checked_ranges(pair, vary), options, memory)


def _file_pair(
    reference: PathLike, production: PathLike, with_files: Sequence[PathLike], overrides: Mapping[str, Any] | None
) -> FilePair:
    extras = [with_files] if isinstance(with_files, str | os.PathLike) else with_files
    return FilePair(reference, production, extras, overrides or {})


def assert_equivalent(
    reference: Any, production: Any, inputs: Arguments = None, *, svg: PathLike | None = None, **options: Any
) -> Report:
    """Raise an AssertionError, with the report as its `report` attribute, unless `compare` proves the programs equal.

    On failure, `svg` names a file for the drawing. The other options are those of `compare`.
    """
    __tracebackhide__ = True
    report = compare(reference, production, inputs, **options)
    if report.passed:
        return report
    drawing = f"\n\nThe graphs are drawn in {report.save_svg(svg)}" if svg is not None else ""
    error = AssertionError(f"{report}{drawing}")
    error.report = report  # type: ignore[attr-defined]
    raise error


def capture(
    program: Any,
    inputs: Arguments = None,
    *,
    forward_only: bool = False,
    eval: bool = False,
    timeout: float | None = None,
    pin: Sequence[str] = (),
    gpu: str | None = None,
) -> torch.fx.GraphModule:
    """The program's functional joint graph.

    It takes the input tensors, the parameters and buffers, and then the output gradients, and returns a dict of the
    outputs, the gradients and the final values of whatever the program mutates.
    """
    pair = ObjectPair(program, program, inputs, Hooks(), None)
    options = Options(forward_only=forward_only, evaluation_mode=eval, timeout=timeout, pin=pin, gpu=gpu)
    with limited(timeout):
        graph, signature = capture_one(pair, options)
    cotangents = [] if signature.loss_only else signature.cotangents.values()
    return to_graph_module(without_scans(graph), [*signature.variables, *cotangents])


def run(
    reference: Any,
    production: Any,
    inputs: Arguments = None,
    *,
    convert_inputs: Callable[..., Any] | None = None,
    convert_state_dict: Callable[[dict[str, torch.Tensor]], Mapping[str, torch.Tensor]] | None = None,
    convert_outputs: Callable[[Any], Any] | None = None,
    donated: Sequence[str] = (),
    device: str = "cpu",
    within: float | None = None,
    references: bool = False,
    forward_only: bool = False,
    eval: bool = False,
    timeout: float | None = None,
) -> RunReport:
    """Execute two programs on `inputs` with their real kernels, and compare the bits. This proves nothing."""
    hooks = checked_hooks(convert_inputs, convert_state_dict, convert_outputs, donated)
    options = RunOptions(str(device), within, references, forward_only, eval)
    with limited(Allowance(timeout).timeout):
        return run_pair(ObjectPair(reference, production, inputs, hooks, None), options)


def run_files(
    reference: PathLike,
    production: PathLike,
    *,
    with_files: Sequence[PathLike] = (),
    overrides: Mapping[str, Any] | None = None,
    device: str = "cpu",
    within: float | None = None,
    references: bool = False,
    forward_only: bool = False,
    eval: bool = False,
    timeout: float | None = None,
    memory: float | None = None,
) -> RunReport:
    """Execute two files in a worker process, as `structeq run` does."""
    options = RunOptions(str(device), within, references, forward_only, eval)
    return jobs.run(_file_pair(reference, production, with_files, overrides), options, Allowance(timeout, memory))


def draft(
    reference: PathLike,
    output: PathLike | None = None,
    *,
    force: bool = False,
    with_files: Sequence[PathLike] = (),
    overrides: Mapping[str, Any] | None = None,
    eval: bool = False,
    timeout: float | None = None,
    memory: float | None = None,
) -> str:
    """The source of an explicit forward and backward, proved equivalent to the reference. `output` receives it too."""
    pair = _file_pair(reference, reference, with_files, overrides)
    if output is not None:
        check_new_file(Path(output), pair.files, force)
    source, inputs = jobs.draft(pair, Options(evaluation_mode=eval, timeout=timeout), memory)
    if output is not None:
        write_whole(Path(output), source, inputs)
    return source


def translate(
    reference: PathLike,
    output: PathLike,
    *,
    agent: str | Sequence[str],
    goal: str | None = None,
    rounds: int = 5,
    timeout: float = 600,
    memory: float = 8,
    force: bool = False,
    with_files: Sequence[PathLike] = (),
    overrides: Mapping[str, Any] | None = None,
    eval: bool = False,
) -> Translation:
    """Ask `agent`, a shell command or a list of arguments, for a production file, as `structeq translate` does.

    The agent's code runs on this machine, with this user's rights.
    """
    pair = _file_pair(reference, reference, with_files, overrides)
    return translate_file(pair, agent, Path(output), goal, Limits(rounds, timeout, memory), force, eval)
