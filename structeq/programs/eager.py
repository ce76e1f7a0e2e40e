"""Running a program's own code on real tensors."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field

import torch

from structeq.gpu.cuda import is_pretended
from structeq.gpu.helion.calls import Calls
from structeq.gpu.jitted import forget_interpreted_kernels, kernels_interpreted
from structeq.gpu.library_ops import OpsOpened
from structeq.ir.evaluate import poison_
from structeq.ir.globs import matches_any
from structeq.ir.graph import GENERATOR, Meta, Variable
from structeq.ir.precision import Float64, Noise, widened
from structeq.ir.ways import ORDINARY, Way
from structeq.programs.program import Instance, Program
from structeq.programs.signature import Signature, Tensors, expected_finals, final_name
from structeq.programs.step import Outcome, StepAgain, run_step
from structeq.runtime import private
from structeq.runtime.moving import CPU, moved
from structeq.runtime.settings import preserved_settings
from structeq.runtime.source import Phase

Values = Callable[[Variable], torch.Tensor]


@dataclass
class Run:
    """What one side gave, under the names that a graph's results have."""

    results: Tensors
    outcome: Outcome = field(default_factory=Outcome)
    precision: Float64 = field(default_factory=Float64)  # what was seen of overflow and of rounding


class Runner:
    """Runs one program again and again, each time from the state in which it was constructed."""

    def __init__(
        self,
        program: Program,
        signature: Signature,
        in_float64: bool,
        device: torch.device = CPU,
        compiles: bool = False,
        interprets: bool = False,
    ) -> None:
        """Unless it `compiles`, code under `torch.compile` runs as it is written.

        If it `interprets`, Triton's kernels run in Triton's interpreter.
        """
        self._kernels = kernels_interpreted if interprets else nullcontext
        self.program, self.signature, self.in_float64 = program, signature, in_float64
        self._device, self._compiler = device, nullcontext if compiles else program.compiler
        self._instance: Instance | None = None

    @property
    def _opens_ops(self) -> bool:
        return self._device == CPU and (is_pretended() or self._kernels is kernels_interpreted)

    @contextmanager
    def _running(self, noise: Noise | None = None) -> Iterator[tuple[Instance, Float64]]:
        mode = Float64(noise)
        with preserved_settings(), self.program.environment(), self._compiler():
            if self._instance is None:
                with Float64() if self.in_float64 else nullcontext():
                    self._instance = self.program.build(self.signature.evaluation_mode)
            modules = self._instance.modules() if self._device != CPU else ()
            state = [tensor for module in modules for tensor in (*module.parameters(), *module.buffers())]
            with (
                moved(state, self._device),
                _restored(self._instance),
                mode if self.in_float64 else nullcontext(),
                OpsOpened() if self._opens_ops else nullcontext(),
                Calls(self.program.generated).caught() if is_pretended() else nullcontext(),
            ):
                yield self._instance, mode

    def run(self, calls: Sequence[Values], seed: int, way: Way = ORDINARY, noise: Noise | None = None) -> Run:
        """Call the program once for each set of values, and return what the last call gave."""
        try:
            return self._run(calls, seed, way, noise)
        except StepAgain:
            return self._run(calls, seed, way, noise)

    def _run(self, calls: Sequence[Values], seed: int, way: Way, noise: Noise | None) -> Run:
        with self._running(noise) as (instance, mode):
            outcome = None
            for number, values in enumerate(calls, start=1):
                world = _RealWorld(values, seed, self.signature.loss_only, self.in_float64, self._device)
                with self._kernels():
                    own_way = way if number == len(calls) else way.of_earlier_calls
                    outcome = run_step(instance, self.signature, world, own_way, outcome)
            assert outcome is not None
            results = {name: value for name, value in outcome.outputs.items() if isinstance(value, torch.Tensor)}
            variables = self.signature.named_variables
            for name, gradient in outcome.gradients.items():
                meta = variables[name].meta
                results[f"{name}.grad"] = (
                    torch.zeros(meta.shape, dtype=meta.dtype, device=self._device)
                    if gradient is None
                    else gradient.to_dense().clone()
                )
        results = {name: value for name, value in results.items() if way.compares(name)}
        return Run(results | {GENERATOR: world.generator}, outcome, mode)

    def expected_finals(self, reference: Run) -> Tensors:
        """The reference's final values in this program's layout, which is production's."""
        converts = self.program.hooks.convert_inputs or self.program.hooks.convert_state_dict
        if converts or self.signature.moves or self._instance is None:
            with self._running() as (instance, _):
                expected = expected_finals(instance, self.signature, reference.outcome.finals)
        else:
            with self.program.environment():  # its patches may rename the arguments
                expected = expected_finals(self._instance, self.signature, reference.outcome.finals)
        return {final_name(name): value for name, value in expected.items()}

    def add_finals(self, reference: Run, production: Run, way: Way = ORDINARY) -> None:
        """Give both runs their final values, except those of donated inputs."""
        if not way.compares(final_name("")):
            return
        expected = self.expected_finals(reference)
        for name, value in production.outcome.finals.items():
            wanted = expected[final_name(name)].to(value.dtype)
            is_donated = matches_any(name, self.program.hooks.donated)
            if not (is_donated and torch.equal(wanted, production.outcome.initials[name])):
                reference.results[final_name(name)], production.results[final_name(name)] = wanted, value


@contextmanager
def _restored(instance: Instance) -> Iterator[None]:
    """The instance may be the caller's own module, so put back everything that a run changes."""
    snapshot = instance.snapshot()
    tensors = {
        id(t): t for t in (*snapshot.tensors.values(), *instance.state().values()) if type(t.data) is torch.Tensor
    }
    with ExitStack() as stack:
        stack.callback(snapshot.restore)
        stack.callback(forget_interpreted_kernels)
        stack.enter_context(private.versions_preserved(t for t in tensors.values() if not t.is_inference()))
        for tensor in tensors.values():
            if tensor.is_leaf and not tensor.is_meta and 0 not in tensor.stride() and tensor.untyped_storage().size():
                stack.callback(_put_back, tensor, tensor.data, tensor.data.clone(), tensor.grad)
                tensor.grad = None
        yield


def _put_back(tensor: torch.Tensor, data: torch.Tensor, value: torch.Tensor, gradient: torch.Tensor | None) -> None:
    tensor.grad = None
    tensor.data = data.copy_(value)
    tensor.grad = gradient


class _RealWorld:
    def __init__(self, values: Values, seed: int, loss_only: bool, in_float64: bool, device: torch.device) -> None:
        self._values, self._seed = values, seed
        self._loss_only, self._in_float64, self._device = loss_only, in_float64, device
        self.generator: torch.Tensor

    def tensor_for(self, variable: Variable) -> torch.Tensor:
        meta = variable.meta._replace(dtype=widened(variable.meta.dtype)) if self._in_float64 else variable.meta
        return _laid_out(self._values(variable), meta, self._device)

    def cotangent_for(self, variable: Variable) -> torch.Tensor:
        tensor = self.tensor_for(variable)
        return torch.ones_like(tensor) if self._loss_only else tensor

    def copy(self, tensor: torch.Tensor) -> torch.Tensor:
        dense = tensor.detach().to_dense()
        return _laid_out(dense, Meta.of(dense)._replace(offset=0), self._device)

    def placed(self, tensor: torch.Tensor, window: Meta, size: int) -> torch.Tensor:
        dense = tensor.detach().to_dense()
        return _laid_out(dense, window._replace(dtype=dense.dtype), self._device, size)

    def storage_size(self, tensor: torch.Tensor) -> int:
        return tensor.untyped_storage().nbytes() // tensor.element_size()

    def aside(self) -> AbstractContextManager[None]:
        return torch.random.fork_rng(devices=[] if self._device == CPU else [self._device])

    def assign(self, tensor: torch.Tensor, value: torch.Tensor) -> None:
        tensor.grad = None
        if self._in_float64 and tensor.dtype != widened(tensor.dtype):
            tensor.data = tensor.data.to(widened(tensor.dtype))
        tensor.data.copy_(value)
        torch.autograd.graph.increment_version(tensor)  # as an optimizer's step does, which a cache may watch for

    def enter(self, phase: Phase) -> None:
        """Only tracing cares which pass is running."""

    def before_call(self) -> None:
        (torch.default_generator if self._device == CPU else torch).manual_seed(self._seed)

    def after_call(self) -> None:
        self.generator = torch.get_rng_state()
        if self._device != CPU:
            own = torch.get_device_module(self._device).get_rng_state(self._device)
            self.generator = torch.cat([self.generator, own])


def _laid_out(value: torch.Tensor, meta: Meta, device: torch.device, size: int = 0) -> torch.Tensor:
    with private.outside_modes():
        memory = torch.empty(max(size, meta.span), dtype=meta.dtype, device=device)
        if len(memory) > meta.numel:
            poison_(memory)
        tensor = memory.new_empty(0).set_(memory.untyped_storage(), meta.offset, meta.shape, meta.strides)
        distinct = tuple(slice(None) if stride else slice(1) for stride in meta.strides)
        tensor[distinct].copy_(value[distinct])
    return tensor
