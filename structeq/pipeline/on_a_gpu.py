"""What would go wrong on a real GPU, although the pretended one let it pass."""

from __future__ import annotations

from structeq.gpu.cuda import Gpu
from structeq.gpu.missing_kernels import lacks_a_cuda_kernel
from structeq.ir.findings import Obstacle
from structeq.pipeline.verdict import Doubt
from structeq.tracing import Trace


def generator_of_the_cpu(gpu: Gpu) -> Doubt | None:
    if not gpu.generator.cpu_only_restorations:
        return None
    frame = gpu.generator.cpu_only_restorations[0]
    reason = "code for a GPU handles the CPU's random generator alone, and a GPU draws from its own"
    fix = "restore CUDA's too, with torch.cuda.get_rng_state and torch.cuda.set_rng_state"
    return Doubt([Obstacle(reason, fix, frame.excerpt() if frame else None)])


def kernel_that_cuda_lacks(reference: Trace, production: Trace) -> Doubt | None:
    """If the reference makes such a call too, then both are meant to keep those tensors on the CPU."""
    if any(map(lacks_a_cuda_kernel, reference.history.nodes)):
        return None
    calls = (node for call in production.every_call for node in call.history.nodes if lacks_a_cuda_kernel(node))
    if (node := next(calls, None)) is None:
        return None
    frame, dtype = node.site.frame, node.inputs[0].meta.dtype
    reason = f"torch has no CUDA kernel for {node.name} on {dtype}, so this raises on a GPU"
    return Doubt([Obstacle(reason, "compute it in another dtype", frame.excerpt() if frame else None)])
