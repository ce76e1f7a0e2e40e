"""What each collective means: the tensors that the ranks receive, in terms of those that they give."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from structeq.core import ranks
from structeq.core.mesh import REDUCTIONS, Ranks, reduced
from structeq.errors import CaptureError

Tensors = list[torch.Tensor]


@dataclass
class Call:
    """One rank's part in a collective. A list holds a tensor for each member, where the collective has one."""

    kind: str
    group: Ranks  # for `send` and `recv`: the sender, then the receiver
    inputs: Tensors = field(default_factory=list)
    outputs: Tensors = field(default_factory=list)
    option: str | int | None = None  # the reduction, or the tag
    root: int | None = None  # a position in the group
    twin: int = 0  # which of the groups of these ranks


def received(calls: Sequence[Call]) -> list[Tensors]:
    """For each member, in the group's order, the values of its outputs. Their shapes are left to the receiver."""
    first, members = calls[0], range(len(calls))
    reduction, root = str(first.option), first.root or 0
    match first.kind:
        case "all_reduce":
            return [[reduced([call.inputs[0] for call in calls], reduction)]] * len(calls)
        case "reduce":  # what the other ranks' buffers then hold is up to the backend
            total = reduced([call.inputs[0] for call in calls], reduction)
            return [[total if member == root else torch.empty_like(total)] for member in members]
        case "reduce_scatter":
            return [[reduced([call.inputs[member] for call in calls], reduction)] for member in members]
        case "all_gather" | "gather":
            return [[other.inputs[0] for other in calls] if call.outputs else [] for call in calls]
        case "all_to_all":
            return [[call.inputs[member] for call in calls] for member in members]
        case "broadcast":
            return [[calls[root].inputs[0]] if call.outputs else [] for call in calls]
        case "scatter":
            return [[calls[root].inputs[member]] for member in members]
        case "send":
            return [[], first.inputs]
    assert first.kind == "barrier", first.kind
    return [[] for _ in calls]


def decode(name: str, arguments: dict[str, Any], rank: int) -> tuple[list[Call], Any]:
    """The calls that one of torch's ops stands for, and the tensors that it returns."""
    handle = arguments["process_group" if "process_group" in arguments else "group_name"]
    group, twin = ranks.ranks_of(handle), ranks.number_among_twins(handle)
    reduction = ranks.reduction_of(arguments["reduce_op"]) if "reduce_op" in arguments else None
    if "reduce_op" in arguments and reduction not in REDUCTIONS:
        raise CaptureError(f"{name} has a reduction that cannot be captured", fix="use SUM, AVG, PRODUCT, MIN or MAX")
    decoder = _in_place if "process_group" in arguments else _functional
    calls, returned = decoder(name, arguments, group, rank)
    for call in calls:
        call.option, call.twin = reduction if call.option is None else call.option, twin
    return calls, returned


def _in_place(name: str, arguments: dict[str, Any], group: Ranks, rank: int) -> tuple[list[Call], Any]:
    first, second, *_ = arguments.values()
    root, is_root = arguments.get("root_rank"), arguments.get("root_rank") == group.index(rank)
    match name:
        case "allreduce_" | "allreduce_coalesced_" | "reduce_":
            kind = "reduce" if name == "reduce_" else "all_reduce"
            calls = [Call(kind, group, [_in_memory_order(t)], [_in_memory_order(t)], root=root) for t in first]
        case "broadcast_":
            flat = [_in_memory_order(tensor) for tensor in first]
            calls = [Call("broadcast", group, [t] * is_root, [t] * (not is_root), root=root) for t in flat]
        case "_allgather_base_":
            calls = [Call("all_gather", group, [second], _parts(first, len(group)))]
        case "allgather_into_tensor_coalesced_":
            calls = [Call("all_gather", group, [given], _parts(out, len(group))) for out, given in zip(first, second)]
        case "allgather_" | "gather_":
            calls = [Call(name[:-1].replace("all", "all_"), group, second, first[0] if first else [], root=root)]
        case "_reduce_scatter_base_":
            calls = [Call("reduce_scatter", group, _parts(second, len(group)), [first])]
        case "reduce_scatter_tensor_coalesced_":
            calls = [Call("reduce_scatter", group, _parts(t, len(group)), [out]) for out, t in zip(first, second)]
        case "reduce_scatter_":
            calls = [Call("reduce_scatter", group, second[0], first)]
        case "scatter_":
            given = [_contiguous(tensor) for tensors in second for tensor in tensors]
            calls = [Call("scatter", group, given, [_contiguous(first[0])], root=root)]
        case "alltoall_":
            calls = [Call("all_to_all", group, list(map(_contiguous, second)), list(map(_contiguous, first)))]
        case "alltoall_base_":
            calls = [_all_to_all(first, second, arguments, group)]
        case "send" | "recv_":
            peer = arguments["dst" if name == "send" else "src"]
            calls = [_transfer(name == "send", group, rank, peer, arguments["tag"], tensor) for tensor in first]
        case "barrier" | "monitored_barrier_":
            calls = [Call("barrier", group)]
        case _:
            raise CaptureError(f"the collective {name} cannot be captured")
    return calls, first


def _functional(name: str, arguments: dict[str, Any], group: Ranks, rank: int) -> tuple[list[Call], Any]:
    first, size = next(iter(arguments.values())), len(group)
    if name == "batch_p2p_ops":
        parts = zip(*(arguments[key] for key in ("op_list", "peer_list", "tag_list", "tensors")))
        return [_transfer(op == "isend", group, rank, *rest) for op, *rest in parts], arguments["tensors"]
    if "coalesced" in name:
        single = name.replace("_coalesced", "")
        decoded = [_functional(single, {**arguments, "inputs": tensor}, group, rank) for tensor in first]
        return [call for calls, _ in decoded for call in calls], [returned for _, returned in decoded]

    def buffer(rows: int) -> torch.Tensor:
        made: torch.Tensor = arguments["out"] if "out" in arguments else first.new_empty(rows, *first.shape[1:])
        return made

    match name.removesuffix("_out"):
        case "all_reduce" | "all_reduce_" | "broadcast" | "broadcast_":
            out = first if name.endswith("_") else first.new_empty(first.shape)
            return [Call(name.removesuffix("_"), group, [first], [out], root=arguments.get("src"))], out
        case "all_gather_into_tensor":
            out = buffer(size * (len(first) if first.dim() else 1))
            return [Call("all_gather", group, [first], _parts(out, size))], out
        case "reduce_scatter_tensor":
            out = buffer(len(first) // size)
            return [Call("reduce_scatter", group, _parts(first.contiguous(), size), [out])], out
        case "all_to_all_single":
            out = buffer(sum(arguments["output_split_sizes"]) if arguments["output_split_sizes"] else len(first))
            return [_all_to_all(out, first.contiguous(), arguments, group)], out
        case "isend" | "irecv":
            peer = arguments["dst" if name == "isend" else "src"]
            return [_transfer(name == "isend", group, rank, peer, arguments["tag"], first)], first
    raise CaptureError(f"the collective {name} cannot be captured")


def _transfer(sends: bool, group: Ranks, rank: int, peer: int, tag: int, tensor: torch.Tensor) -> Call:
    channel = f"tag {tag} of the group of {group}"
    if sends:
        return Call("send", (rank, group[peer]), [_contiguous(tensor)], [], channel)
    return Call("recv", (group[peer], rank), [], [_contiguous(tensor)], channel)


def _all_to_all(out: torch.Tensor, given: torch.Tensor, arguments: dict[str, Any], group: Ranks) -> Call:
    inputs, outputs = (
        list(_contiguous(tensor).split(list(sizes))) if sizes else _parts(tensor, len(group))
        for tensor, sizes in ((given, arguments["input_split_sizes"]), (out, arguments["output_split_sizes"]))
    )
    return Call("all_to_all", group, inputs, outputs)


def _contiguous(tensor: torch.Tensor) -> torch.Tensor:
    if not tensor.is_contiguous():
        raise CaptureError(
            "a collective is given a tensor that is not contiguous, which some backends reject and others scramble",
            fix="call .contiguous() first",
        )
    return tensor


def _in_memory_order(tensor: torch.Tensor) -> torch.Tensor:
    """Backends move memory, so a transposed tensor is fine if every rank's is transposed alike."""
    order = sorted(range(tensor.dim()), key=lambda axis: -tensor.stride()[axis])
    return tensor if tensor.is_contiguous() else _contiguous(tensor.permute(order))


def _parts(tensor: torch.Tensor, count: int) -> Tensors:
    if tensor.numel() % count:
        raise ValueError(f"a tensor of {tensor.numel()} elements does not divide among {count} ranks")
    is_by_rows = tensor.dim() and len(tensor) % count == 0
    return list(_contiguous(tensor if is_by_rows else _contiguous(tensor).view(-1)).tensor_split(count))
