"""One rank's use of each collective. Run as a script, it saves what real gloo processes give."""

import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional

RANKS, ROWS = 3, 6
WHOLE = torch.randn(RANKS * ROWS, 2, generator=torch.Generator().manual_seed(0))
USES = []


def use(function):
    USES.append(function)
    return function


def blanks(x, count=RANKS):
    return [torch.zeros_like(x) for _ in range(count)]


@use
def all_reduce(x):
    reductions = (dist.ReduceOp.SUM, dist.ReduceOp.AVG, dist.ReduceOp.PRODUCT, dist.ReduceOp.MAX, dist.ReduceOp.MIN)
    copies = [x.clone() for _ in reductions]
    for work in [dist.all_reduce(copy, op, async_op=True) for copy, op in zip(copies, reductions)]:
        work.wait()
    return torch.cat(copies)


@use
def reduce_then_broadcast(x):
    dist.reduce(x, dst=1)
    dist.broadcast(x, src=1)
    return x


@use
def all_gather(x):
    parts, whole = blanks(x), x.new_empty(RANKS * ROWS, 2)
    dist.all_gather(parts, x)
    dist.all_gather_into_tensor(whole, 2 * x)
    return torch.cat([*parts, whole])


@use
def gather_then_scatter(x):
    parts = blanks(x) if dist.get_rank() == 2 else None
    dist.gather(x, parts, dst=2)
    dist.scatter(x, parts and [k * part for k, part in enumerate(parts[::-1], 1)], src=2)
    return x


@use
def reduce_scatter(x):
    first, second = blanks(x[:2], 2)
    dist.reduce_scatter_tensor(first, x)
    dist.reduce_scatter(second, list(x.flip(0).chunk(RANKS)), dist.ReduceOp.MAX)
    return torch.cat([first, second])


@use
def all_to_all(x):
    even, uneven = torch.empty_like(x), torch.empty_like(x)
    sent = [(dist.get_rank() + peer) % RANKS + 1 for peer in range(RANKS)]
    dist.all_to_all_single(even, x)
    dist.all_to_all_single(uneven, x, sent, sent)
    return torch.cat([even, uneven])


@use
def send_and_receive(x):
    rank, (first, second) = dist.get_rank(), blanks(x, 2)
    after, before = (rank + 1) % RANKS, (rank - 1) % RANKS
    sending = dist.isend(x, after)
    dist.recv(first, before)
    sending.wait()
    for work in dist.batch_isend_irecv([dist.P2POp(dist.isend, x, before), dist.P2POp(dist.irecv, second, after)]):
        work.wait()
    return torch.cat([first, second])


@use
def on_a_subgroup(x):
    group = dist.new_group([0, 2])
    if dist.get_rank() != 1:
        other = x + 1
        dist.all_reduce(x, group=group)
        dist.broadcast(other, src=2, group=group)
        return x * other
    return x


@use
def layouts_that_gloo_reads(x):
    summed, columns, whole = x.T.contiguous().T, torch.zeros(ROWS, 2 * RANKS), x.new_empty(RANKS * ROWS, 2)
    dist.all_gather_into_tensor(whole, summed)
    dist.all_reduce(summed)
    dist.all_gather(list(columns.chunk(RANKS, 1)), x)
    dist.reduce_scatter(x, list(columns.chunk(RANKS, 1)))
    return torch.cat([summed, whole, x])


@use
def in_place_on_its_own_part(x):
    own = x.chunk(RANKS)[dist.get_rank()]
    dist.reduce_scatter_tensor(own, x)
    dist.all_gather_into_tensor(x, own)
    return x


@use
def functional_forms(x):
    world = dist.group.WORLD
    return torch.cat(
        [
            functional.all_reduce(x, "max", world),
            functional.all_gather_tensor(x, 1, world).reshape(-1, 2),
            functional.reduce_scatter_tensor(x, "sum", 0, world),
            functional.all_to_all_single(x, None, None, world),
            functional.broadcast(x, 1, world),
            functional.permute_tensor(x.flatten(), [1, 2, 0], world).view(-1, 2),
        ]
    )


# gloo raises on these. Each runs on every rank, or on none.
REJECTED_BY_GLOO = {
    "average of integers": lambda x: dist.all_reduce(x.long(), dist.ReduceOp.AVG),
    "float8": lambda x: dist.all_reduce(x.to(torch.float8_e4m3fn)),
    "flat buffers": lambda x: dist.all_gather(blanks(x.flatten(), dist.get_world_size()), x),
    "flat whole": lambda x: dist.all_gather_into_tensor(x.new_empty(dist.get_world_size() * x.numel()), x),
}
REJECTED_BY_BOTH = {
    "average of booleans": lambda x: dist.all_reduce(x > 0, dist.ReduceOp.AVG),
    "int16": lambda x: dist.all_reduce(x.short()),
    "broadcast of int16": lambda x: dist.broadcast(x.short(), 0),
}


def raises(call):
    try:
        call(WHOLE[:ROWS].clone())
    except (RuntimeError, ValueError, TypeError):
        return True
    return False


def run_rank(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    dist.init_process_group("gloo", init_method=(folder / "store").as_uri(), rank=rank, world_size=RANKS)
    results = {function.__name__: function(WHOLE.chunk(RANKS)[rank].clone()) for function in USES}
    results["raises"] = {name: raises(call) for name, call in (REJECTED_BY_GLOO | REJECTED_BY_BOTH).items()}
    torch.save(results, folder / f"{rank}.pt")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    torch.multiprocessing.start_processes(run_rank, (Path(sys.argv[1]),), RANKS, start_method="fork")
