"""structeq on PyTorch's own operator samples, forward and backward: `python -m benchmarks.operators [NAME]...`"""

import argparse
import collections
import multiprocessing
import sys
import warnings
from collections.abc import Callable, Iterator

import torch
from torch.testing._internal.common_methods_invocations import op_db, python_ref_db

import structeq
from benchmarks.samples import arguments_of, as_program, run_eagerly, samples_of
from structeq.errors import InternalError
from structeq.options import Options
from structeq.pipeline import compare_pair
from structeq.programs.loading import ObjectPair
from structeq.programs.program import Hooks

SAMPLES, CHANGES = 4, 2  # for each op, and for each sample
PATIENCE = 180  # seconds, for one op
DTYPE = torch.float32
OPS = {op.full_name: op for op in op_db if op.supports_autograd and DTYPE in op.supported_backward_dtypes("cpu")}
OPS = {name: op for name, op in OPS.items() if not name.startswith("jiterator")}  # CUDA only
REFS = {ref.torch_opinfo.full_name: ref.op for ref in python_ref_db if ref.name.startswith("_refs")}
OTHER_WORD = {"mean": "sum", "sum": "mean", "none": "sum", "floor": "trunc", "trunc": "floor", "amax": "amin"}
OTHER_WORD |= {"reflect": "replicate", "zeros": "border", "ortho": "forward", "tanh": "none", "same": "valid"}


def verdict(reference: Callable, production: Callable, inputs: list, **settings: object) -> str:
    options = Options(blames=False, checks_proofs=False, **settings)
    try:
        return compare_pair(ObjectPair(reference, production, inputs, Hooks(), None), options).verdict
    except Exception as error:
        is_a_refusal = isinstance(error, structeq.StructeqError) and not isinstance(error, InternalError)
        return "refused" if is_a_refusal else f"a bug: {error!r}"


def agree(expected: dict, actual: dict) -> bool:
    try:
        for name, wanted in expected.items():
            torch.testing.assert_close(actual[name], wanted, rtol=1e-3, atol=1e-4, equal_nan=True)
    except (AssertionError, KeyError):
        return False
    return True


def replay(program: Callable, inputs: list, expected: dict, cotangents: dict) -> str:
    try:
        graph = structeq.capture(program, inputs)
    except structeq.StructeqError:
        return "refused"
    torch.manual_seed(0)
    return "agrees" if agree(expected, graph(*(t.detach() for t in inputs), *cotangents.values())) else "DIFFERS"


def changes_to(sample) -> Iterator[dict]:
    for place, value in reversed(list(enumerate(arguments_of(sample)))):
        if isinstance(value, bool):
            yield {place: not value}
        elif isinstance(value, int | float):
            yield from ({place: value + step} for step in ((1, -1) if isinstance(value, int) else (0.25,)))
        elif isinstance(value, str) and value in OTHER_WORD:
            yield {place: OTHER_WORD[value]}


def changed_calls(op, sample, expected: dict) -> Iterator[Callable]:
    """The same call with one other argument, where that changes the result."""
    if any(value.to_dense().isnan().any() for value in expected.values()):
        return  # the sample lies outside the domain
    for change in changes_to(sample):
        if "native_batch_norm" in op.name and sample.args[-4] is None and False in change.values():
            continue  # eager PyTorch crashes, in evaluation mode with no running statistics
        program, inputs = as_program(op.op, sample, change)
        try:
            actual, _ = run_eagerly(program, inputs)
        except Exception:  # the other argument is not valid
            continue
        if not agree(expected, actual):
            yield program


def against_reference(name: str, sample) -> str:
    """Forward only, since many of the references have no backward."""
    program, inputs = as_program(OPS[name].op, sample)
    return verdict(
        program, as_program(REFS[name], sample)[0], [tensor.detach() for tensor in inputs], forward_only=True
    )


def outcomes(name: str, only_refs: bool) -> dict[str, list[str]]:
    op, found = OPS[name], collections.defaultdict(list)
    for sample in samples_of(op, DTYPE, SAMPLES, requires_grad=True):
        program, inputs = as_program(op.op, sample)
        if only_refs:
            found["against torch._refs"].append(against_reference(name, sample))
            continue
        found["against itself"].append(verdict(program, program, inputs))
        if found["against itself"][-1] == "refused":
            continue
        if "on the pretended GPU" not in found:
            found["on the pretended GPU"].append(verdict(program, program, inputs, gpu="H100"))
        try:
            expected, cotangents = run_eagerly(program, inputs)
        except RuntimeError:  # the backward of `linalg.eig` rejects most gradients
            continue
        found["replayed"].append(replay(program, inputs, expected, cotangents))
        for _, other in zip(range(CHANGES), changed_calls(op, sample, expected)):
            found["with another argument"].append(verdict(program, other, inputs))
        if name in REFS:
            found["against torch._refs"].append(against_reference(name, sample))
    return dict(found)


WANTED = {"against itself": {"equivalent"}, "replayed": {"agrees"}, "against torch._refs": {"equivalent"}}
WANTED["on the pretended GPU"] = {"equivalent"}
WRONG = {"against itself": "different", "replayed": "DIFFERS", "with another argument": "equivalent"}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(OPS))
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--refs", action="store_true", help="run the check against torch._refs alone")
    options = parser.parse_args()
    names = [name for name in options.names if name in REFS or not options.refs]
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    samples, ops = collections.defaultdict(collections.Counter), collections.defaultdict(list)
    with multiprocessing.get_context("fork").Pool(options.jobs) as pool:
        for name, job in [(name, pool.apply_async(outcomes, (name, options.refs))) for name in names]:
            try:
                found = job.get(PATIENCE)
            except multiprocessing.TimeoutError:  # some kernels trust their arguments, and corrupt the heap
                found = {"against itself": ["crashed"]}
            for check, seen in found.items():
                samples[check].update(seen)
                ops[check].append(set(seen) <= WANTED.get(check, {"different", "unknown", "refused"}))
                if not ops[check][-1]:
                    print(f"{name}, {check}: {', '.join(seen)}", flush=True)
    for check, counts in samples.items():
        details = ", ".join(f"{count} {outcome}" for outcome, count in counts.most_common())
        print(f"{check}: holds for {sum(ops[check])} of {len(ops[check])} ops; samples: {details}")
    return any(samples[check][outcome] for check, outcome in WRONG.items())


if __name__ == "__main__":
    sys.exit(main())
