"""Giving a lane-wise kernel another block size.

A kernel is lane-wise if its lanes never meet, and know only their offset, `program_id(0) * BLOCK + arange(0, BLOCK)`.
Then the block size does not matter. With blocks as long as a row, `offset // row` is the program and `offset % row` the
lane: both affine.
"""

from __future__ import annotations

import copy
import itertools
from typing import NamedTuple

from structeq.errors import CaptureError
from structeq.frontends.triton import arithmetic, known
from structeq.frontends.triton.buffers import Buffers
from structeq.frontends.triton.known import GRID_RANK
from structeq.frontends.triton.pieces import overlap
from structeq.frontends.triton.races import Grid, Touch
from structeq.frontends.triton.ttir import WRITES, Body, Op, entry_of, ops_in

_LANEWISE = WRITES | {"tt.load", "tt.addptr", "tt.splat", "tt.get_program_id", "tt.make_range", "arith.constant"}
_CONTROL = frozenset({"scf.for", "scf.if", "scf.yield", "tt.return"})
_WIDTH = "%retiled.width"


class Part(NamedTuple):
    grid: Grid
    body: Body
    lanes: int


class _Offset(NamedTuple):
    """The ops that make a lane's offset."""

    product: Op
    factor: str  # the name of the block size in the product
    lanes: Op
    block: int


def retiled(body: Body, sizes: tuple[int, ...], width: int) -> list[Part] | None:
    """The same offsets in blocks of `width`, and a shorter block for the rest. None unless the kernel is lane-wise."""
    offset = _lane_offset(body)
    if offset is None or sizes[1:] != (1, 1) or sizes[0] * offset.block >= 1 << 31:
        return None
    programs, rest = divmod(sizes[0] * offset.block, width)
    if programs < 2 or max(programs, width) > known.MAX_ENUMERATED:
        return None
    parts = [(range(programs), width), (range(programs, programs + 1), rest)]
    return [Part((ids, range(1), range(1)), _resized(body, width, lanes), lanes) for ids, lanes in parts if lanes]


def _lane_offset(body: Body) -> _Offset | None:
    """None unless the kernel is lane-wise."""
    ops = list(ops_in(body))
    ids, ranges = ([op for op in ops if op.name == name] for name in ("tt.get_program_id", "tt.make_range"))
    if len(ids) != 1 or len(ranges) != 1 or ids[0].word != "x" or ranges[0].attributes["start"] != 0:
        return None
    block = ranges[0].attributes["end"]
    if not all(_is_lanewise(op, block) for op in ops):
        return None
    product = _only_user(ids[0], "arith.muli", ops)
    start = product and _only_user(product, "tt.splat", ops)
    total = start and _only_user(start, "arith.addi", ops)
    if product is None or total is None or total is not _only_user(ranges[0], "arith.addi", ops):
        return None
    for op in ops:
        if op.name == "arith.constant" and op.results[0] in product.operands and op.constant == block:
            return _Offset(product, op.results[0], ranges[0], block)
    return None


def _is_lanewise(op: Op, block: int) -> bool:
    """A scalar store is not: it happens once for each program."""
    shapes = {kind.shape for kind in op.types}
    if op.name in WRITES:
        return shapes == {(block,)}
    return shapes <= {(), (block,)} and (op.name in _LANEWISE | _CONTROL or arithmetic.function_name(op) is not None)


def _only_user(op: Op, name: str, ops: list[Op]) -> Op | None:
    """Past any casts to a wider integer."""
    users = [other for other in ops for operand in other.operands if operand == op.results[0]]
    if len(users) == 1 and users[0].name == "arith.extsi":
        return _only_user(users[0], name, ops)
    return users[0] if len(users) == 1 and users[0].name == name else None


def _resized(original: Body, width: int, lanes: int) -> Body:
    body = copy.deepcopy(original)
    offset = _lane_offset(body)
    assert offset is not None
    (program,) = (name for name in offset.product.operands if name != offset.factor)
    offset.product.operands = [program, _WIDTH]
    offset.lanes.attributes["end"] = lanes
    for op in ops_in(body):
        op.types = [kind._replace(shape=(lanes,)) if kind.shape else kind for kind in op.types]
    constant = Op("arith.constant", [_WIDTH], attributes={"value": width}, types=offset.product.types)
    entry_of(body).ops.insert(0, constant)
    return body


def check_lanes_are_apart(buffers: Buffers, parts: list[Part]) -> None:
    """Lanes that share a block here may be in different programs on the device, where they would race."""
    for buffer, part in itertools.product(buffers.all, parts):
        accesses = [access for access in buffer.accesses if access.grid[0].start in part.grid[0]]
        stores = (access for access in accesses if access.kind == "writes" and access.pieces)
        is_shared = any(store.lanes[GRID_RANK] != part.lanes for store in stores)
        if is_shared or any(itertools.starmap(_may_meet, itertools.combinations(accesses, 2))):
            raise CaptureError(f"several lanes touch one element of {buffer.name}")


def _may_meet(first: Touch, second: Touch) -> bool:
    kinds = {first.kind, second.kind}
    if len(kinds) == 1 and "writes" not in kinds:
        return False
    is_one_lane = (first.grid, first.lanes, first.pieces) == (second.grid, second.lanes, second.pieces)
    if is_one_lane and kinds <= {"reads", "writes"} and first.is_certain and second.is_certain:
        return False
    return overlap(first.pieces, second.pieces)
