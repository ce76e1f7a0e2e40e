"""What a repro script for a mesh has beside `harness.py`: a process for each rank, on gloo over loopback."""

import datetime
import functools
import itertools
import os
import sys
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor, Replicate

from structeq.report.harness import Tensors, by_name, call, mapped, named, outputs_of

REDUCTIONS = {"sum": torch.sum, "avg": torch.mean, "product": torch.prod, "max": torch.amax, "min": torch.amin}


def local(tensor: torch.Tensor) -> torch.Tensor:
    return (tensor.to_local() if isinstance(tensor, DTensor) else tensor).detach()


def of_all_ranks(value: Any) -> list[Any]:
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


class Job:
    """All ranks together, as one program on whole tensors. Each rank runs this too, and gets the same wholes."""

    def __init__(self, program: Any, case: dict[str, Any]) -> None:
        mesh, self.arriving = case["mesh"], case["arriving"]
        self.program, self.cuts, self.is_explicit = program, mesh["cuts"], mesh["is explicit"]
        self.saved: Any = None
        self.places = list(itertools.product(*map(range, mesh["sizes"])))
        self.state = {name: torch.nn.Parameter(own, False) for name, own in self.wholes(self.own_state()).items()}
        name = "forward_backward" if hasattr(program, "forward_backward") else "forward"
        self.entry = getattr(program, name)
        setattr(
            self,
            name,
            functools.wraps(self.entry)(lambda *args, **kwargs: self.start([*args, *kwargs.values()], [*kwargs])),
        )

    def state_dict(self, keep_vars: bool = True) -> Tensors:
        return dict(self.state)

    def own_state(self) -> Tensors:
        if not isinstance(self.program, torch.nn.Module):
            return {}
        for module in self.program.modules():
            if isinstance(module, FSDPModule):
                module.reshard()
        tensors = (
            *self.program.named_parameters(remove_duplicate=False),
            *self.program.named_buffers(remove_duplicate=False),
        )
        return {name: tensor for name, tensor in tensors if name in self.cuts}

    def piece(self, name: str, whole: torch.Tensor) -> torch.Tensor:
        for axis, kind, dim, _ in self.cuts[name]:
            if kind == "shard":
                size, place = -(-whole.shape[dim] // (self.places[-1][axis] + 1)), self.places[dist.get_rank()][axis]
                whole = whole.movedim(dim, 0)[place * size : (place + 1) * size].movedim(0, dim)
        return whole.detach().clone(memory_format=torch.contiguous_format)

    def wholes(self, pieces: Tensors, suffix: str = "") -> Tensors:
        """From the first replica that has each."""
        held, found = of_all_ranks({name: local(piece).clone() for name, piece in pieces.items()}), {}
        for name in dict.fromkeys(name for own in held for name in own):
            parts = {place: own[name] for place, own in zip(self.places, held) if name in own}
            for axis, kind, dim, reduction in reversed(self.cuts[name + suffix]):
                groups: dict[tuple[int, ...], list[torch.Tensor]] = {}
                for place, part in parts.items():
                    groups.setdefault((*place[:axis], 0, *place[axis + 1 :]), []).append(part)
                for group in groups.values():
                    if kind == "shard":
                        group[0] = torch.cat(group, dim)
                    elif kind == "partial":
                        group[0] = REDUCTIONS[reduction](torch.stack(group), 0).to(group[0].dtype)  # type: ignore[operator]
                parts = {place: group[0] for place, group in groups.items()}
            (found[name],) = parts.values()
        return found

    def start(self, values: list[Any], keywords: list[str]) -> tuple[Any, Any]:
        given = by_name(self.entry, values, keywords)
        self.given = named(given, "") | self.state
        self.arguments = mapped(
            given, "", lambda name, own: self.piece(name[1:], own).requires_grad_(own.requires_grad)
        )
        for name, tensor in self.own_state().items():
            tensor.grad = None
            local(tensor).copy_(self.piece(name, self.state[name]))
        is_plain = self.entry.__name__ != "forward_backward" and not self.is_explicit
        with torch.set_grad_enabled(is_plain):
            returned = call(self.program if is_plain and callable(self.program) else self.entry, self.arguments)
        returned, self.saved = (returned, None) if is_plain else returned
        self.outputs, wholes = outputs_of(returned), self.wholes(outputs_of(returned))
        outline = next(own for own in of_all_ranks(mapped(returned, "", lambda *_: torch.empty(0))) if own is not None)
        remaining, self.names = iter(wholes.values()), [name for name in wholes if name in self.arriving]
        self.write_back()
        outputs = mapped(outline, "", lambda *_: next(remaining))
        return outputs, self.gradients(self.saved) if hasattr(self, "forward_backward") else None

    def backward(self, saved: None, *arriving: torch.Tensor) -> Tensors:
        pieces = {name: self.piece(name, own) for name, own in zip(self.names, arriving) if name in self.outputs}
        if self.is_explicit:
            return self.gradients(self.program.backward(self.saved, *pieces.values()))
        for name, output in self.outputs.items():
            if isinstance(output, DTensor) and name in pieces:
                placements = [Replicate() if own.is_partial() else own for own in output.placements]
                layout = {"shape": output.shape, "stride": output.stride()}
                pieces[name] = DTensor.from_local(pieces[name], output.device_mesh, placements, **layout)  # type: ignore[arg-type]
        live = [name for name in pieces if self.outputs[name].requires_grad]
        torch.autograd.backward([self.outputs[name] for name in live], [pieces[name] for name in live])
        return self.gradients({name: own.grad for name, own in (named(self.arguments, "") | self.own_state()).items()})

    def gradients(self, own: Any) -> Tensors:
        if not isinstance(own, Mapping):
            own = dict(zip(self.arguments, own if isinstance(own, list | tuple) else [own]))
        self.write_back()
        return self.wholes(named(own, ""), ".grad")

    def write_back(self) -> None:
        for name, whole in self.wholes(named(self.arguments, "") | self.own_state()).items():
            self.given[name].data.copy_(whole)


def on_each_rank(count: int, work: Callable[[], int]) -> int:
    """What the first rank's work returns. The others print nothing."""

    def run(rank: int, folder: Path) -> None:
        loopback = "lo0" if sys.platform == "darwin" else "lo"
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(count), GLOO_SOCKET_IFNAME=loopback)
        store, patience = (folder / "store").as_uri(), datetime.timedelta(minutes=2)
        dist.init_process_group("gloo", init_method=store, rank=rank, world_size=count, timeout=patience)
        vars(dist).update(dict.fromkeys(("init_process_group", "destroy_process_group"), lambda *args, **kwargs: None))
        with (folder / f"{rank}.txt").open("w") as ignored:
            sys.stdout = ignored if rank else sys.stdout
            (folder / str(rank)).write_text(str(work()))
            dist.barrier()
            sys.stdout = sys.__stdout__

    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(run, (Path(folder),), count, start_method="fork")  # type: ignore[attr-defined,no-untyped-call]
        return int((Path(folder) / "0").read_text())
