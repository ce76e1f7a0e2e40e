"""Two compiler tests: `python -m benchmarks.compilers`

Inductor's attention patterns against their replacements, and AOTAutograd's partitioned graphs against eager.
"""

import collections
import inspect
import warnings
from collections.abc import Callable, Iterator
from types import SimpleNamespace

import torch
from torch._functorch.aot_autograd import aot_function, make_boxed_func
from torch._functorch.partitioners import default_partition, min_cut_rematerialization_partition
from torch._inductor.fx_passes import fuse_attention

import structeq


def attention_patterns() -> Iterator[tuple[str, Callable, Callable, list]]:
    """Each pattern once, with no dropout, and with its backward unless Inductor keeps it for inference."""
    seen = set()
    for name, entry in fuse_attention._get_sfdp_patterns():
        number = name.removeprefix("_sfdp_pattern_").partition("_")[0]
        needs_half = "float16" in inspect.getsource(getattr(fuse_attention, f"_sfdp_pattern_{number}"))
        if number not in seen and ("half" in name) == needs_half and "bs1" not in name:
            seen.add(number)
            is_training = name.endswith("training")
            tensors = [_example(tensor, is_training) for tensor in entry["example_inputs"]]
            scalars = [0.0 if key == "dropout_p" else value for key, value in entry["scalar_workaround"].items()]
            yield number, entry["search_fn"], entry["replace_fn"], [*tensors, *scalars]


def _example(tensor: torch.Tensor, is_training: bool) -> torch.Tensor | float:
    if tensor.dim() == 0:
        return tensor.item()
    example = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype).copy_(torch.randn(tensor.shape))
    return example.requires_grad_(tensor.requires_grad and is_training)


def partitioned(function: Callable, inputs: list, partition: Callable) -> SimpleNamespace:
    """AOTAutograd's two graphs, as a program with an explicit backward. The function has one output."""
    graphs = []

    def keep(graph: torch.fx.GraphModule, examples: list) -> Callable:
        graphs.append(graph)
        return make_boxed_func(graph)

    aot_function(function, keep, keep, partition)(*(t.detach().requires_grad_() for t in inputs)).sum().backward()
    forward_graph, backward_graph = graphs

    def forward(*arguments):
        output, *saved = forward_graph(*arguments)
        return output, saved

    return SimpleNamespace(forward=forward, backward=lambda saved, gradient: tuple(backward_graph(*saved, gradient)))


def block(x, qkv, up, down):
    q, k, v = (torch.nn.functional.layer_norm(x, x.shape[-1:]) @ qkv).chunk(3, -1)
    x = x + (q @ k.mT / 4).softmax(-1) @ v
    return x + torch.nn.functional.gelu(x @ up) @ down


BLOCK_INPUTS = [torch.randn(shape, requires_grad=True) for shape in [(2, 5, 8), (8, 24), (8, 32), (32, 8)]]
PARTITIONS = [default_partition, min_cut_rematerialization_partition]


def main() -> None:
    warnings.simplefilter("ignore")
    verdicts = collections.defaultdict(list)
    for number, pattern, replacement, inputs in attention_patterns():
        report = structeq.compare(pattern, replacement, inputs)
        verdicts[report.verdict].append(number)
        if not report.passed:
            print(f"pattern {number}: {report}\n")
    for verdict, numbers in verdicts.items():
        print(f"attention patterns, {verdict}: {len(numbers)} ({', '.join(numbers)})")
    for partition in PARTITIONS:
        report = structeq.compare(block, partitioned(block, BLOCK_INPUTS, partition), BLOCK_INPUTS)
        print(f"{partition.__name__}: {report.verdict}, {report.level}")


if __name__ == "__main__":
    main()
