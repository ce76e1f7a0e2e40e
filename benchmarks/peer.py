"""structeq beside SentryWard, on forward kernels that both can read: `python -m benchmarks.peer`.

It needs `pip install sentryward`, which
gets each kernel's PTX for sm_100, with its launch and a binding of its pointers to the reference. The
kernels have one warp, since with four it reports a potential race in Triton's reductions. The references
keep to the methods that it reads.
"""

import json
import runpy
import tempfile
import time
from pathlib import Path

import sentryward
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

import structeq

SIZES = ((4, 100), (256, 1000))  # rows and width
TIMEOUT = 30
KERNELS = {  # the reference, the kernel's result, and a fault as an edit of that
    "product": ("x * w + x", "x * w + x", ("+ x", "- x")),
    "swiglu": ("x / (1 + (-x).exp()) * w", "x * tl.sigmoid(x) * w", ("sigmoid(x)", "sigmoid(w)")),
    "rmsnorm": (
        "x * ((x * x).mean(-1, keepdim=True) + 0.125).rsqrt() * w",
        "x * tl.rsqrt(tl.sum(x * x) / WIDTH + 0.125) * w",
        ("/ WIDTH", "/ BLOCK"),
    ),
    "softmax": (
        "(e := (x * w - (x * w).amax(-1, keepdim=True)).exp()) / e.sum(-1, keepdim=True)",
        "tl.exp(z - tl.max(z)) / tl.sum(tl.exp(z - tl.max(z)))",
        ("/ tl.sum(tl.exp(z - tl.max(z)))", "/ tl.sum(tl.exp(z))"),
    ),
}
REFERENCE = """
import torch

def reference(x, w):
    return {formula}

forward = reference

def get_inputs():
    return [torch.randn({rows}, {width}), torch.randn({width})]
"""
PRODUCTION = """
import torch, triton, triton.language as tl

@triton.jit
def kernel(X, W, OUT, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    row, columns = tl.program_id(0), tl.arange(0, BLOCK)
    inside = columns < WIDTH
    x, w = tl.load(X + row * WIDTH + columns, inside, 0.0), tl.load(W + columns, inside, 0.0)
    z = tl.where(inside, x * w, -float("inf"))
    tl.store(OUT + row * WIDTH + columns, {formula}, inside)

def forward(x, w):
    out = torch.empty_like(x)
    kernel[(len(x),)](x, w, out, len(w), triton.next_power_of_2(len(w)), num_warps=1)
    return out
"""


def _binding(rows: int, width: int) -> dict:
    shapes = {"x": ([rows, width], [4 * width, 4]), "w": ([width], [4])}
    storage = {name: f"6:global{len(name)}:{name}" for name in ("x", "w", "out")}
    layouts = {
        storage[name]: {"source_offset": 0, "target_offset": 0, "element_bytes": 4, "shape": shape}
        | {"source_strides_bytes": strides, "target_strides_bytes": strides}
        for name, (shape, strides) in shapes.items()
    }
    inputs = {"allocations": {storage[name]: name for name in shapes}, "parameters": {}, "layouts": layouts}
    output = {"kind": "dense_tensor", "element_bytes": 4, "shape": [rows, width]}
    for side in ("left", "right"):
        output |= {f"{side}_allocation": storage["out"], f"{side}_offset": 0, f"{side}_strides_bytes": [4 * width, 4]}
    return {
        "schema": "spverify.equivalence-mapping.v1",
        "left_inputs": inputs,
        "right_inputs": inputs,
        "outputs": output,
        "output_value_semantics": "ideal_real",
        "reference": {
            "arguments": [{"name": name, "allocation": storage[name], "dtype": "float32"} for name in shapes]
        },
    }


def _by_sentryward(folder: Path, rows: int, width: int) -> str:
    constants = {"WIDTH": width, "BLOCK": triton.next_power_of_2(width)}
    signature = dict.fromkeys(("X", "W", "OUT"), "*fp32") | dict.fromkeys(constants, "constexpr")
    source = ASTSource(runpy.run_path(str(folder / "prod.py"))["kernel"], signature, constants)
    compiled = triton.compile(source, target=GPUTarget("cuda", 100, 32), options={"num_warps": 1})
    launch = {"grid_dim": [rows, 1, 1], "block_dim": [32 * compiled.metadata.num_warps, 1, 1]}
    pointers = [
        {"parameter": place, "type": "pointer", "space": "global", "object": name}
        for place, name in enumerate(("x", "w", "out"))
    ]
    launch["dynamic_shared_bytes"] = compiled.metadata.shared
    description = {"schema": "spverify.kernel-input/v1", "launch": launch, "declarations": pointers}
    (folder / "kernel.ptx").write_text(compiled.asm["ptx"])
    (folder / "input.json").write_text(json.dumps(description))
    (folder / "reference_binding.json").write_text(json.dumps(_binding(rows, width)))
    result = sentryward.verify(
        folder / "kernel.ptx", input=folder / "input.json", reference=folder / "ref.py", timeout_seconds=TIMEOUT
    )
    codes = [entry.get("code") for entry in result["diagnostics"]] if result["result"] != "verified" else []
    return " ".join(filter(None, [result["result"], *dict.fromkeys(codes)]))


def _by_structeq(folder: Path, rows: int, width: int) -> str:
    return structeq.compare_files(folder / "ref.py", folder / "prod.py", timeout=TIMEOUT, fix=False).verdict


def main() -> None:
    for rows, width in SIZES:
        for name, (reference, formula, fault) in KERNELS.items():
            for kind, text in (("correct", formula), ("fault", formula.replace(*fault))):
                with tempfile.TemporaryDirectory() as folder:
                    Path(folder, "ref.py").write_text(REFERENCE.format(formula=reference, rows=rows, width=width))
                    Path(folder, "prod.py").write_text(PRODUCTION.format(formula=text))
                    answers = []
                    for judge in (_by_structeq, _by_sentryward):
                        start = time.perf_counter()
                        answers.append(f"{judge(Path(folder), rows, width)} in {time.perf_counter() - start:.1f} s")
                print(f"{name}, {kind}, {rows} x {width}: structeq {answers[0]}, SentryWard {answers[1]}", flush=True)


if __name__ == "__main__":
    main()
