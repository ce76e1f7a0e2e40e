"""What each collective means: the tensors that the ranks receive, in terms of those that they give."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from structeq.errors import CaptureError
from structeq.ir.mesh import REDUCTIONS, Ranks, reduced
from structeq.programs import ranks

Tensors = list[torch.Tensor]

TRANSFERS = ("send", "recv")
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


@dataclass
class Contribution:
    """One rank's part in a collective. A list holds a tensor for each member, where the collective has one."""

    kind: str
    group: Ranks  # for `send` and `recv`: the sender, then the receiver
    inputs: Tensors = field(default_factory=list)
    outputs: Tensors = field(default_factory=list)
    option: str | int | None = None  # the reduction, or the tag
    root: int | None = None  # a position in the group
    twin: int = 0  # which of the groups of these ranks
    within: Ranks = ()  # for `send` and `recv`: the process group
    is_strided: bool = False  # it has a tensor that gloo reads rightly, and NCCL rejects as not contiguous
    has_unlike_shapes: bool = False  # gloo asks for equal shapes in it, and NCCL only for counts that fit
    is_padded: bool = False  # its tensors are longer than the parts that really travel


def received(calls: Sequence[Contribution]) -> list[Tensors]:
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


def senders_to(call: Contribution) -> set[int]:
    """The ranks whose calls say what this one receives."""
    return {call.group[call.root or 0]} if call.kind in ("broadcast", "scatter", "recv") else set(call.group)


def decode(name: str, arguments: dict[str, Any], rank: int) -> tuple[list[Contribution], Any]:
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


def _in_place(name: str, arguments: dict[str, Any], group: Ranks, rank: int) -> tuple[list[Contribution], Any]:
    first, second, *_ = arguments.values()
    root, is_root = arguments.get("root_rank"), arguments.get("root_rank") == group.index(rank)
    match name:
        case "allreduce_" | "reduce_" | "broadcast_":
            kind = "all_reduce" if name == "allreduce_" else name.removesuffix("_")
            calls = [_on_one_buffer(kind, group, tensor, root, is_root) for tensor in first]
        case "allreduce_coalesced_":
            calls = [Contribution("all_reduce", group, [_in_memory_order(t)], [_in_memory_order(t)]) for t in first]
        case "_allgather_base_":
            calls = [_all_gather(group, second, _parts(first, len(group)))]
        case "allgather_into_tensor_coalesced_":
            calls = [_all_gather(group, _contiguous(t), _parts(out, len(group))) for out, t in zip(first, second)]
        case "allgather_":
            calls = [_all_gather(group, second[0], first[0])]
        case "gather_":
            gathered = _one_for_each(group, first[0], second[0]) if is_root else []
            calls = [Contribution("gather", group, [_contiguous(second[0])], gathered, root=root)]
        case "_reduce_scatter_base_":
            calls = [_reduce_scatter(group, _parts(second, len(group)), first)]
        case "reduce_scatter_tensor_coalesced_":
            calls = [_reduce_scatter(group, _parts(t, len(group)), out) for out, t in zip(first, second)]
        case "reduce_scatter_":
            calls = [_reduce_scatter(group, second[0], first[0])]
        case "scatter_":
            given = _one_for_each(group, second[0], first[0]) if is_root else []
            calls = [Contribution("scatter", group, given, [_contiguous(first[0])], root=root)]
        case "alltoall_":
            inputs, outputs = (list(map(_contiguous, _counted(group, tensors))) for tensors in (second, first))
            calls = [Contribution("all_to_all", group, inputs, outputs)]
        case "alltoall_base_":
            calls = [_all_to_all(first, second, arguments, group)]
        case "send" | "recv_":
            peer = arguments["dst" if name == "send" else "src"]
            calls = [_transfer(name == "send", group, rank, peer, arguments["tag"], tensor) for tensor in first]
        case "barrier" | "monitored_barrier_":
            calls = [Contribution("barrier", group)]
        case _:
            raise CaptureError(f"the collective {name} cannot be captured")
    return calls, first


def _functional(name: str, arguments: dict[str, Any], group: Ranks, rank: int) -> tuple[list[Contribution], Any]:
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
        case "all_reduce" | "broadcast":
            out = first.new_empty(first.shape)
            return [Contribution(name, group, [first], [out], root=arguments.get("src"))], out
        case "all_reduce_" | "broadcast_":
            root = arguments.get("src")
            return [_on_one_buffer(name.removesuffix("_"), group, first, root, root == group.index(rank))], first
        case "all_gather_into_tensor":
            out = buffer(size * (len(first) if first.dim() else 1))
            return [Contribution("all_gather", group, [first], _parts(out, size))], out
        case "reduce_scatter_tensor":
            out = buffer(len(first) // size)
            return [Contribution("reduce_scatter", group, _parts(first.contiguous(), size), [_contiguous(out)])], out
        case "all_to_all_single":
            out = buffer(sum(arguments["output_split_sizes"]) if arguments["output_split_sizes"] else len(first))
            return [_all_to_all(out, first.contiguous(), arguments, group)], out
        case "isend" | "irecv":
            peer = arguments["dst" if name == "isend" else "src"]
            return [_transfer(name == "isend", group, rank, peer, arguments["tag"], first)], first
    raise CaptureError(f"the collective {name} cannot be captured")


def _transfer(sends: bool, group: Ranks, rank: int, peer: int, tag: int, tensor: torch.Tensor) -> Contribution:
    if sends:
        return Contribution("send", (rank, group[peer]), [_contiguous(tensor)], [], tag, within=group)
    return Contribution("recv", (group[peer], rank), [], [_contiguous(tensor)], tag, within=group)


def _on_one_buffer(kind: str, group: Ranks, tensor: torch.Tensor, root: int | None, is_root: bool) -> Contribution:
    memory = _in_memory_order(tensor)
    inputs = [memory] if kind != "broadcast" or is_root else []
    outputs = [memory] if kind != "broadcast" or not is_root else []
    return Contribution(kind, group, inputs, outputs, root=root, is_strided=_is_strided(tensor))


def _all_gather(group: Ranks, given: torch.Tensor, outputs: Tensors) -> Contribution:
    are_alike = all(out.shape == given.shape for out in _counted(group, outputs))
    if not are_alike:  # NCCL then receives straight into them
        outputs = list(map(_contiguous, outputs))
    if not _is_strided(given):  # NCCL takes channels last, and may send it as it lies
        _contiguous(given)
    return Contribution(
        "all_gather", group, [given], outputs, is_strided=_is_strided(given), has_unlike_shapes=not are_alike
    )


def _reduce_scatter(group: Ranks, inputs: Tensors, out: torch.Tensor) -> Contribution:
    """gloo adds the memory of clones, which close a tensor's gaps and keep the order of its axes."""
    are_alike = all(tensor.shape == out.shape for tensor in _counted(group, inputs))
    for tensor in inputs:
        strides = [stride for size, stride in zip(tensor.shape, tensor.stride()) if size > 1 and stride]
        if not are_alike or strides != sorted(strides, reverse=True):
            _contiguous(tensor)
    return Contribution("reduce_scatter", group, inputs, [_contiguous(out)], has_unlike_shapes=not are_alike)


def _counted(group: Ranks, tensors: Tensors) -> Tensors:
    if len(tensors) != len(group):
        raise ValueError(f"a collective over {len(group)} ranks is given a list of {len(tensors)} tensors")
    return tensors


def _one_for_each(group: Ranks, tensors: Tensors, own: torch.Tensor) -> Tensors:
    """The root's list in a gather or a scatter."""
    if odd := [tensor for tensor in _counted(group, tensors) if tensor.shape != own.shape]:
        raise ValueError(
            f"the root's list has a tensor of shape {list(odd[0].shape)}, and its own is {list(own.shape)}"
        )
    return list(map(_contiguous, tensors))


def _all_to_all(out: torch.Tensor, given: torch.Tensor, arguments: dict[str, Any], group: Ranks) -> Contribution:
    for tensor, sizes in ((given, arguments["input_split_sizes"]), (out, arguments["output_split_sizes"])):
        if not sizes and len(tensor) % len(group):
            raise ValueError(f"a tensor of {len(tensor)} rows does not divide among {len(group)} ranks")
    inputs, outputs = (
        list(_contiguous(tensor).split(list(sizes))) if sizes else _parts(tensor, len(group))
        for tensor, sizes in ((given, arguments["input_split_sizes"]), (out, arguments["output_split_sizes"]))
    )
    return Contribution("all_to_all", group, _counted(group, inputs), _counted(group, outputs))


def _is_strided(tensor: torch.Tensor) -> bool:
    channels_last = _CHANNELS_LAST.get(tensor.dim(), torch.contiguous_format)
    return not (tensor.is_contiguous() or tensor.is_contiguous(memory_format=channels_last))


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
