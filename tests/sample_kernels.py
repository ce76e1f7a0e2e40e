"""Triton kernels that use each construct. Run as a script under Triton's interpreter, it saves what they give."""

import sys

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

LAUNCHERS = {}


def launcher(*shapes):
    def register(function):
        LAUNCHERS[function.__name__] = function, shapes
        return function

    return register


def inputs_of(name):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator) for shape in LAUNCHERS[name][1]]


@triton.jit
def _pointwise(X, Y, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(X + at, mask=at < n, other=1.0)
    y = tl.sigmoid(x) + tl.log(tl.abs(x)) * tl.sin(x) - tl.exp2(x) / tl.sqrt(x * x + 1) + tl.floor(x * 3)
    y += tl.minimum(tl.maximum(x, -0.5), 0.25) + (x * 4).to(tl.int32) % 3 + (at // 3 - at % 4) + tl.fma(x, x, x)
    tl.store(Y + at, tl.where((x > 0) | (at == 2), y, -y), mask=at < n)


@launcher((37,))
def pointwise(x):
    y = torch.empty_like(x)
    _pointwise[(3,)](x, y, 37, BLOCK=16)
    return y


@triton.jit
def _reductions(X, Y, n, BLOCK: tl.constexpr):
    row, lane = tl.program_id(0), tl.arange(0, BLOCK)
    x = tl.load(X + row * n + lane, mask=lane < n, other=0.0)
    y = tl.cumsum(x, 0) + tl.cumsum(x, 0, reverse=True) * tl.max(x, 0) - tl.min(x, 0) + tl.argmax(x, 0) + tl.sum(x)
    tl.store(Y + row * n + (n - 1 - lane), y, mask=lane < n)


@launcher((5, 11))
def reductions(x):
    y = torch.empty_like(x)
    _reductions[(5,)](x, y, 11, BLOCK=16)
    return y


@triton.jit
def _branches(X, Y, n, BLOCK: tl.constexpr):
    row, lane = tl.program_id(0), tl.arange(0, BLOCK)
    if row >= n:
        return
    x = tl.load(X + row * BLOCK + lane)
    if row % 2 == 0:
        x = x * 2
    if tl.sum(x) > 0:
        tl.store(Y + row * BLOCK + lane, x)
    else:
        for _ in range(row):
            x += 1
        tl.store(Y + row * BLOCK + lane, -x)


@launcher((5, 4))
def branches(x):
    y = torch.empty_like(x)
    _branches[(7,)](x, y, 5, BLOCK=4)
    return y


@triton.jit
def _grouped_product(A, B, C, M, N, K, TILE: tl.constexpr, GROUP: tl.constexpr):
    tiles_m, tiles_n = tl.cdiv(M, TILE), tl.cdiv(N, TILE)
    first = tl.program_id(0) // (GROUP * tiles_n) * GROUP
    size = min(tiles_m - first, GROUP)
    m = (first + tl.program_id(0) % (GROUP * tiles_n) % size) * TILE + tl.arange(0, TILE)
    n = tl.program_id(0) % (GROUP * tiles_n) // size * TILE + tl.arange(0, TILE)
    k = tl.arange(0, TILE)
    left, right = A + m[:, None] % M * K + k[None, :], B + k[:, None] * N + n[None, :] % N
    total = tl.zeros((TILE, TILE), tl.float32)
    for start in range(0, K, TILE):
        a = tl.load(left, mask=k[None, :] < K - start, other=0.0)
        b = tl.load(right, mask=k[:, None] < K - start, other=0.0)
        total = tl.dot(a, b, total)
        left += TILE
        right += TILE * N
    tl.store(C + m[:, None] * N + n[None, :], total, mask=(m[:, None] < M) & (n[None, :] < N))


@launcher((40, 150), (150, 20))
def grouped_product(a, b):
    (m, k), n = a.shape, b.shape[1]
    c = a.new_empty(m, n)
    _grouped_product[(triton.cdiv(m, 16) * triton.cdiv(n, 16),)](a, b, c, m, n, k, TILE=16, GROUP=2)
    return c


@triton.jit
def _column_sums(X, Y, Z, rows, per_program, BLOCK: tl.constexpr):
    lane, total = tl.arange(0, BLOCK), tl.zeros((BLOCK,), tl.float32)
    first = tl.program_id(0) * per_program
    for row in range(first, min(first + per_program, rows)):
        x = tl.load(X + row * BLOCK + lane)
        tl.store(Z + row * BLOCK + lane, x * row)
        total += x * x
    tl.atomic_add(Y + lane, total)


@launcher((45, 4))
def column_sums(x):
    y, z = x.new_zeros(4), torch.empty_like(x)
    _column_sums[(4,)](x, y, z, 45, 13, BLOCK=4)
    return y + z


@triton.jit
def _running_total(X, rows, BLOCK: tl.constexpr):
    lane, total = tl.arange(0, BLOCK), tl.zeros((BLOCK,), tl.float32)
    for row in range(1, rows):
        tl.store(X + row * BLOCK + lane, tl.load(X + row * BLOCK + lane) + tl.load(X + (row - 1) * BLOCK + lane))
    for row in range(rows):
        total += tl.load(X + row * BLOCK + lane)
        tl.store(X + row * BLOCK + lane, total)


@launcher((12, 4))
def trips_that_depend_on_each_other(x):
    y = x.clone()
    _running_total[(1,)](y, 12, BLOCK=4)
    return y


@triton.jit
def _lookup(TABLE, IDS, Y, TOTALS, BLOCK: tl.constexpr):
    row, lane = tl.program_id(0), tl.arange(0, BLOCK)
    index = tl.load(IDS + row)
    value = tl.load(TABLE + index * BLOCK + lane)
    tl.store(Y + row * BLOCK + lane, value)
    tl.atomic_add(TOTALS + index * BLOCK + lane, value)


@launcher((5, 4), (7, 5))
def loaded_indices(table, scores):
    y, totals = table.new_empty(7, 4), torch.zeros_like(table)
    _lookup[(7,)](table, scores.argmax(1), y, totals, BLOCK=4)
    return torch.cat([y, totals])


@triton.jit
def _shuffle(X, Y, N: tl.constexpr):
    at = tl.arange(0, N)[:, None] * N + tl.arange(0, N)[None, :]
    even, odd = tl.split(tl.reshape(tl.trans(tl.load(X + at)), (N, N // 2, 2)))
    tl.store(Y + at, tl.reshape(tl.join(odd, even * 2), (N, N)))


@launcher((4, 4))
def reshapes(x):
    y = torch.empty_like(x)
    _shuffle[(1,)](x, y, N=4)
    return y


@triton.jit
def _transpose_blocks(X, Y, M, N, TILE: tl.constexpr):
    m, n = tl.program_id(0) * TILE, tl.program_id(1) * TILE
    source = tl.make_block_ptr(X, (M, N), (N, 1), (m, n), (TILE, TILE), (1, 0))
    target = tl.make_block_ptr(Y, (N, M), (M, 1), (n, m), (TILE, TILE), (1, 0))
    tile = tl.load(source, boundary_check=(0, 1), padding_option="zero")
    tl.store(target, tl.trans(tile), boundary_check=(0, 1))


@launcher((6, 10))
def block_pointers(x):
    y = x.new_empty(10, 6)
    _transpose_blocks[(2, 3)](x, y, 6, 10, TILE=4)
    return y


@triton.jit
def _double_tiles(X, Y, M, N, TILE: tl.constexpr):
    source = tl.make_tensor_descriptor(X, [M, N], [N, 1], [TILE, TILE])
    target = tl.make_tensor_descriptor(Y, [M, N], [N, 1], [TILE, TILE])
    corner = [tl.program_id(0) * TILE, tl.program_id(1) * TILE]
    target.store(corner, source.load(corner) * 2)


@launcher((12, 20))
def descriptors(x):
    y = torch.empty_like(x)
    _double_tiles[(2, 3)](x, y, 12, 20, TILE=8)
    return y


@triton.jit
def _merge_moments(mean, squares, count, other_mean, other_squares, other_count):
    gap, share = other_mean - mean, other_count / (count + other_count)
    return mean + gap * share, squares + other_squares + gap * gap * count * share, count + other_count


@triton.jit
def _compose(gate, state, next_gate, next_state):
    return gate * next_gate, state * next_gate + next_state


@triton.jit
def _combining(A, X, Y, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    a, x = tl.load(A + at), tl.load(X + at)
    _, squares, count = tl.reduce((x, tl.zeros_like(x), tl.full(x.shape, 1.0, tl.float32)), 0, _merge_moments)
    _, forwards = tl.associative_scan((a, x), 0, _compose)
    _, backwards = tl.associative_scan((a, x), 0, _compose, reverse=True)
    tl.store(Y + at, forwards + 2 * backwards + squares / count + tl.gather(a, tl.arange(0, BLOCK) * 3 % BLOCK, 0))


@launcher((3, 8), (3, 8))
def combining_functions(a, x):
    y = torch.empty_like(x)
    _combining[(3,)](a, x, y, BLOCK=8)
    return y


@triton.jit
def _extremes(X, HIGH, LOW, BLOCK: tl.constexpr):
    lane = tl.arange(0, BLOCK)
    x = tl.load(X + tl.program_id(0) * BLOCK + lane)
    tl.atomic_max(HIGH + lane // 2, x)
    tl.atomic_min(LOW + lane // 2, x, mask=x > -1)


@launcher((5, 8))
def atomic_extremes(x):
    high, low = x.new_full((4,), -torch.inf), x.new_full((4,), 0.25)
    _extremes[(5,)](x, high, low, BLOCK=8)
    return torch.cat([high, low])


@triton.jit
def _bits(X, Y, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    x = tl.load(X + at)
    signed, unsigned = x.to(tl.int32, bitcast=True), x.to(tl.uint32, bitcast=True)
    power_of_two = (signed & 0x7F800000).to(tl.float32, bitcast=True)
    fields = (signed >> 28) + (unsigned >> 28).to(tl.int32) + (unsigned % 7).to(tl.int32) + (unsigned > 2**30)
    low_byte = tl.load(X.to(tl.pointer_type(tl.int32)) + at).to(tl.uint8)
    tl.store(Y + at, power_of_two + fields + (low_byte >> 1) + ((signed << 9) ^ signed) % 5)


@launcher((512,))
def bits(x):
    y = torch.empty_like(x)
    _bits[(1,)](x, y, BLOCK=512)
    return y


@triton.jit
def _permutations(X, Y, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    at = tl.arange(0, ROWS)[:, None] * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    x = tl.load(X + at)
    tl.store(Y + at, tl.flip(x, 0) + 2 * tl.flip(x, 1) + 3 * tl.sort(x) + 5 * tl.sort(x, descending=True))


@launcher((2, 8))
def permutations(x):
    y = torch.empty_like(x)
    _permutations[(1,)](x, y, *x.shape)
    return y


@triton.jit
def _counts_and_ties(X, Y, BLOCK: tl.constexpr):
    bins = tl.minimum(tl.abs(tl.load(X + tl.arange(0, BLOCK)) * 2).to(tl.int32), 3)
    first = tl.argmax(bins, 0) + 1000 * tl.argmin(bins, 0)
    tl.store(Y + tl.arange(0, 4), tl.histogram(bins, 4) + first)


@launcher((512,))
def counts_and_ties(x):
    y = x.new_empty(4)
    _counts_and_ties[(1,)](x, y, BLOCK=512)
    return y


@triton.jit
def _shift_tiles(source, target, TILE: tl.constexpr):
    corner = [tl.program_id(0) * TILE, tl.program_id(1) * TILE]
    target.store(corner, source.load([corner[0] + 1, corner[1] + 4]) + 1)


@launcher((12, 20))
def host_descriptors(x):
    y = torch.empty_like(x)
    _shift_tiles[(2, 3)](TensorDescriptor.from_tensor(x, [8, 8]), TensorDescriptor.from_tensor(y, [8, 8]), TILE=8)
    return y


@triton.jit
def _segment_sums(X, ENDS, Y):
    segment = tl.program_id(0)
    at, end = tl.load(ENDS + segment), tl.load(ENDS + segment + 1)
    if at == end:
        return
    total = 0.0
    while at < end:
        total += tl.load(X + at)
        at += 1
    tl.store(Y + segment, total)


@launcher((9,))
def bounds_from_a_table(x):
    y = x.new_full((4,), -1.0)
    _segment_sums[(4,)](x, torch.tensor([0, 2, 2, 8, 9], dtype=torch.int32), y)
    return y


@triton.jit
def _through_addresses(ADDRESSES, Y, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    source = tl.load(ADDRESSES + tl.program_id(0)).to(tl.pointer_type(tl.float32))
    tl.store(Y + tl.program_id(0) * BLOCK + at, tl.load(source + at))


@launcher((2, 8), (8,))
def table_of_addresses(x, z):
    y = x.new_empty(3, 8)
    _through_addresses[(3,)](torch.tensor([x[1].data_ptr(), z.data_ptr(), x.data_ptr() + 12]), y, BLOCK=8)
    return y


@triton.jit
def _partial_sums(X, SUMS, LOCKS, GROUPS: tl.constexpr, BLOCK: tl.constexpr):
    at, group = tl.arange(0, BLOCK), tl.program_id(0) % GROUPS
    term = tl.load(X + tl.program_id(0) * BLOCK + at)
    while tl.atomic_cas(LOCKS + group, 0, 1) == 1:
        pass
    if tl.load(LOCKS + GROUPS + group) == 0:
        tl.atomic_xchg(LOCKS + GROUPS + group, 1)
    else:
        term += tl.load(SUMS + group * BLOCK + at)
    tl.store(SUMS + group * BLOCK + at, term)
    tl.debug_barrier()
    tl.atomic_xchg(LOCKS + group, 0)


@launcher((11, 8))
def locks(x):
    sums, locks = x.new_empty(3, 8), torch.zeros(6, dtype=torch.int32)
    _partial_sums[(11,)](x, sums, locks, GROUPS=3, BLOCK=8)
    return sums + locks.sum()


if __name__ == "__main__":
    results = {}
    for name, (function, _) in LAUNCHERS.items():
        try:
            results[name] = function(*inputs_of(name))
        except Exception as error:
            results[name] = str(error)
    torch.save(results, sys.argv[1])
