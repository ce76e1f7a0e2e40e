"""A script that shows a counterexample without structeq."""

from __future__ import annotations

import base64
import math
import operator
import os
import pprint
import textwrap
import zlib
from pathlib import Path

import torch

from structeq.errors import OutputError
from structeq.ir.findings import Counterexample
from structeq.ir.graph import Meta
from structeq.ir.mesh import MAX_REPLAYED_RANKS, Mesh
from structeq.ir.ways import laid_out
from structeq.programs.moves import Move, Source, Step
from structeq.programs.signature import Signature
from structeq.report import harness
from structeq.report.result import Result, Sources
from structeq.report.saving import write_whole

_MAX_SPELLED_OUT = 2048  # elements

_HEADER = '''"""Runs two programs on an input on which they differ, and exits with 1 for as long as they do."""
'''
_HELPERS = """

def sparse(shape, elements):
    tensor = torch.zeros(shape, dtype=torch.float64)
    for index, value in elements.items():
        tensor[index] = value
    return tensor


def packed(shape, text):
    import base64, zlib

    return torch.frombuffer(bytearray(zlib.decompress(base64.b64decode(text))), dtype=torch.float64).view(shape)


inf = torch.inf
"""


def save(result: Result, path: Path) -> Path:
    if obstacle := obstacle_to(result):
        raise OutputError(f"{path} cannot be written: {obstacle}")
    write_whole(path, script(result, path.resolve().parent), result.input_files)
    return path


def obstacle_to(result: Result) -> str | None:
    if result.counterexample is None or result.signature is None:
        return "there is no counterexample"
    if not result.counterexample.calls[-1] and result.signature.variables:
        return "the inputs are too large to write down: shrink them with --set"
    way = result.counterexample.way
    if way.other_forward or way.accumulates or way.reuses_tensors or way.question or way.choice:
        return f"the difference shows when {way.description}, which a repro script cannot bring about"
    if result.sources is None:
        return "a repro script loads two Python files"
    if (mesh := result.sources.mesh) and mesh.size > MAX_REPLAYED_RANKS:
        return f"it would start more than {MAX_REPLAYED_RANKS} processes: shrink MESH with --set"
    inputs = (
        own for name, own in (mesh.met if mesh else {}).items() if not name.endswith(".grad") and "output" not in name
    )
    return "an input is partial" if any(own.kind == "partial" for placements in inputs for own in placements) else None


def script(result: Result, folder: Path) -> str:
    assert result.counterexample is not None and result.signature is not None and result.sources is not None
    found = result.shrink() if result.shrink else result.counterexample
    case = _description(found, result.signature, result.sources, folder) | {"explicit": result.explicit}
    if result.compiled and result.compiled.graphs and result.compiled.differs_from != "source":
        case |= {"compiles": True, "float64": False}
    body = Path(harness.__file__).read_text(encoding="utf-8").partition("\n")[2].rstrip()
    calls = "".join(_call(found, number, result.signature) for number in range(len(found.calls)))
    start = "main(CASE, CALLS, Path(__file__).resolve().parent, paired)"
    if mesh := result.sources.mesh:
        case |= {
            "mesh": _layout(mesh) | {"is explicit": result.sources.ranks_are_explicit},
            "explicit": [*result.explicit, "production"],
        }
        lines = Path(harness.__file__).with_name("mesh_harness.py").read_text(encoding="utf-8").splitlines()[1:]
        body += "\n\n" + "\n".join(line for line in lines if not line.startswith("from structeq"))
        start = f"on_each_rank({mesh.size}, lambda: {start.removesuffix(')')}, Job))"
    data = f"CASE = {pprint.pformat(case, width=110, sort_dicts=False)}\n\nCALLS = [\n{calls}]\n"
    ending = f'\nif __name__ == "__main__":\n    sys.exit({start})\n'
    return f"{_HEADER}{body}\n{_HELPERS}{_pairing(result.signature)}{data}{ending}"


def _description(found: Counterexample, signature: Signature, sources: Sources, folder: Path) -> dict[str, object]:
    sizes = [abs(gap.reference - gap.production) for gap in found.gaps]
    return {
        "reference": os.path.relpath(sources.reference.resolve(), folder),
        "production": os.path.relpath(sources.production.resolve(), folder),
        "overrides": {os.path.relpath(file.resolve(), folder): dict(own) for file, own in sources.overrides.items()},
        "working folder": os.path.relpath(Path.cwd(), folder),
        "eval": signature.evaluation_mode,
        "float64": not found.is_native,
        "compiles": False,
        "seed": found.seed,
        "has gradients": found.way.has_gradients,
        "sets requires_grad": bool(found.way.differentiated or found.way.frozen),
        "arriving": {
            name: _place(*laid_out(variable.meta, found.layout))
            for name, variable in signature.cotangents_in(found.way).items()
            if found.way.has_gradients and name not in found.way.absent
        },
        "arguments": list(signature.arguments),
        "keywords": signature.keywords,
        "variables": {
            variable.name: (variable.meta.dtype, found.way.requires_grad(variable), _place(*variable.storage))
            for variable in signature.variables
        },
        "state": {name: variable.name for name, variable in signature.state.items()},
        "results": [gap.result for gap in found.gaps],
        "smallest gap": min([size for size in sizes if math.isfinite(size)], default=1.0) / 2,
    }


def _layout(mesh: Mesh) -> dict[str, object]:
    cuts = {
        name: [(axis, *own[:3]) for axis, _, own in mesh.in_the_order_of_cutting(placements)]
        for name, placements in mesh.met.items()
    }
    return {"sizes": list(mesh.axes.values()), "cuts": cuts}


def _pairing(signature: Signature) -> str:
    """The source of a function from the reference's state to production's."""
    lines = [f"own[{own!r}] = state[{name!r}]" for own, name in signature.pairing.items() if name]
    for own, move in signature.moves.items():
        lines += _steps(move, f"own[{own!r}]")
    return "\n\ndef paired(state):\n" + "".join(f"    {line}\n" for line in ("own = {}", *lines, "return own")) + "\n\n"


def _steps(move: Move, target: str) -> list[str]:
    names = {step: f"t{number}" for number, step in enumerate(move.steps)}

    def text(argument: object) -> str:
        if isinstance(argument, list | tuple):
            return f"[{', '.join(map(text, argument))}]"
        if isinstance(argument, torch.Tensor):
            return f"torch.tensor({argument.tolist()}, dtype={argument.dtype})"
        if isinstance(argument, Source):
            return f"state[{argument.name!r}]"
        return names[argument] if isinstance(argument, Step) else repr(argument)

    lines = []
    for step, name in names.items():
        arguments = [*map(text, step.args), *(f"{key}={text(value)}" for key, value in step.kwargs.items())]
        if step.op is operator.getitem:
            lines.append(f"{name} = {arguments[0]}[{arguments[1]}]")
        else:
            lines.append(f"{name} = torch.ops.{step.op}({', '.join(arguments)})")
    return [*lines, f"{target} = {text(move.result)}"]


def _place(window: Meta, size: int) -> tuple[tuple[int, ...], int, int]:
    return window.strides, window.offset, size


def _call(found: Counterexample, number: int, signature: Signature) -> str:
    lines = []
    for variable, value in found.calls[number].items():
        is_a_seed = variable.kind == "cotangent" and signature.loss_only
        text = f"{variable.name!r}: {_tensor(torch.ones_like(value) if is_a_seed else value)},"
        lines.append(
            textwrap.fill(text, 120, initial_indent=" " * 8, subsequent_indent=" " * 12, break_long_words=False)
        )
    return "    {\n" + "\n".join(lines) + "\n    },\n"


def _tensor(value: torch.Tensor) -> str:
    value = value.double() if value.is_floating_point() else value
    shape, flat = list(value.shape), value.reshape(-1)
    if value.numel() and bool((flat == flat[0]).all()):
        return f"torch.full({shape}, {flat[0].item()!r}, dtype={value.dtype})"
    if value.is_floating_point() and int(value.count_nonzero()) <= min(value.numel() // 4, _MAX_SPELLED_OUT):
        return f"sparse({shape}, { ({tuple(index): value[*index].item() for index in value.nonzero().tolist()}) })"
    if value.numel() <= _MAX_SPELLED_OUT or not value.is_floating_point():
        return f"torch.tensor({value.tolist()}, dtype={value.dtype}).view({shape})"
    return f"packed({shape}, {base64.b64encode(zlib.compress(flat.numpy().tobytes())).decode()!r})"
