"""Running a program with a mesh for real: a process for each rank, on gloo over loopback."""

from __future__ import annotations

import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path

import torch

from structeq.errors import LoadError, ProgramError
from structeq.ir.findings import Counterexample
from structeq.ir.graph import Variable
from structeq.ir.ways import ORDINARY
from structeq.programs.signature import Signature, Tensors
from structeq.report import repro
from structeq.report.result import Result, Sources


def results_on_gloo(
    sources: Sources, signature: Signature, explicit: list[str], values: Mapping[Variable, torch.Tensor], seed: int
) -> Tensors:
    """Production's, from the script that would show a counterexample with these values."""
    variables = [*signature.variables, *signature.cotangents.values()]
    run = Counterexample("the examples", [{own: values[own] for own in variables}], seed, ORDINARY, [], is_native=True)
    result = Result(sources=sources, signature=signature, explicit=explicit, counterexample=run)
    if obstacle := repro.obstacle_to(result):
        raise LoadError(f"the ranks cannot be run: {obstacle}")
    with tempfile.TemporaryDirectory() as name:
        script, saved = Path(name) / "ranks.py", Path(name) / "results.pt"
        script.write_text(repro.script(result, Path(name).resolve()), encoding="utf-8")
        ended = subprocess.run([sys.executable, script, saved], capture_output=True, text=True, check=False)
        if ended.returncode:
            raise ProgramError(f"on gloo, a rank raised {ended.stderr.strip().splitlines()[-1]}")
        results: Tensors = torch.load(saved)
    return results
