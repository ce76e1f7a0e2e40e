"""What production needs of its caller or of a real GPU, beyond the reference, is listed or is an obstacle."""

import pytest
import torch

import structeq
from structeq.gpu.missing_kernels import NOT_FOR_HALVES, NOT_FOR_INTEGERS

HEADER = "import torch\nfrom torch.nn import functional as F\nfrom torch.nn.attention import sdpa_kernel, SDPBackend\n"


@pytest.fixture
def on_a_gpu(write):
    def compare(reference, production, example="torch.randn(1, 4, 4, device='cuda')"):
        inputs = f"\ndef get_inputs():\n    return [{example}]"
        files = [
            write(name, f"{HEADER}def forward(x):\n    {body}{inputs}")
            for name, body in (("ref.py", reference), ("prod.py", production))
        ]
        return structeq.compare_files(*files)

    return compare


def assumptions(report):
    assert report.verdict == "equivalent", report
    return " | ".join(report.to_dict()["assumptions"])


@pytest.mark.parametrize(
    ("production", "words"),
    [
        ("return x @ x.cpu()", "puts on the CPU"),
        ("return x @ x.to('cpu')", "puts on the CPU"),
        ("return (x @ x).cpu()", "output is on the CPU"),
        ("return x.pin_memory() @ x", "pinned"),
        ("return x @ x.cpu().pin_memory().to(x.device)", None),
    ],
)
def test_moves_to_the_cpu(on_a_gpu, production, words):
    listed = assumptions(on_a_gpu("return x @ x", production))
    assert words in listed if words else "CPU" not in listed


def test_a_move_to_the_cpu_makes_a_copy(on_a_gpu):
    assert on_a_gpu("return x.mul_(2) + 0", "x.cpu().mul_(2)\n    return x + 0").verdict == "different"


@pytest.mark.parametrize("fallback", ["", ", SDPBackend.MATH"])
def test_attention_with_fused_kernels_only(on_a_gpu, fallback):
    call = "return F.scaled_dot_product_attention(*[x.reshape(1, 1, 2, -1).half()] * 3)"
    report = on_a_gpu(call, f"with sdpa_kernel([SDPBackend.FLASH_ATTENTION{fallback}]):\n        {call}")
    assert ("fused attention kernels" in assumptions(report)) == (not fallback)


def test_an_integer_product_has_no_cuda_kernel(on_a_gpu):
    by_hand, example = "return (x[:, :, None] * x).sum(1)", "torch.randint(9, (4, 4), device='cuda')"
    report = on_a_gpu(by_hand, "return x @ x", example)
    assert report.verdict == "unknown" and "no CUDA kernel for mm" in str(report)
    assert on_a_gpu(by_hand, "return x @ x", example.replace(", device='cuda'", "")).verdict == "equivalent"


@pytest.mark.slow
def test_the_missing_kernels_are_those_that_torch_lists():
    op_db = pytest.importorskip("torch.testing._internal.common_methods_invocations").op_db
    on_cuda = {info.name: info.supported_dtypes("cuda") for info in op_db}
    for names, dtype in ((NOT_FOR_INTEGERS, torch.int64), (NOT_FOR_HALVES, torch.float16)):
        listed = names & on_cuda.keys()
        assert len(listed) > 3 and not [name for name in listed if dtype in on_cuda[name]]


class Viewing(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return (x.view(-1) * 2).view(x.shape)

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 2


@pytest.mark.parametrize(
    ("production", "requires_grad"),
    [
        (Viewing.apply, True),
        (lambda x: (x[:1] * 2).expand(3, 4), False),
        (torch.inference_mode()(lambda x: x * 2), False),
        (lambda x: (x.view(-1) * 2).view(x.shape), True),
    ],
)
def test_outputs_that_cannot_be_written(production, requires_grad):
    x = torch.randn(3, 4, requires_grad=requires_grad)
    is_broadcast = production(x).stride(0) == 0
    report = structeq.compare(lambda x: (x[:1] * 2).repeat(3, 1) if is_broadcast else x * 2, production, [x])
    try:
        production(x).add_(1)
    except RuntimeError:
        assert "nobody writes to output" in assumptions(report)
    else:
        assert "nobody writes to output" not in assumptions(report)


def test_asking_whether_an_input_is_a_leaf():
    x = torch.randn(3, requires_grad=True)
    report = structeq.compare(lambda x: x.relu(), lambda x: torch.nn.functional.relu(x, x.grad_fn is not None), [x])
    assert "`grad_fn`" in assumptions(report)


class Remembering(torch.nn.Module):
    def __init__(self, keep):
        super().__init__()
        self.keep = keep
        self.register_buffer("last", torch.zeros(3))

    def forward(self, x):
        y = x + self.last
        self.last = self.keep(x)
        return y


@pytest.mark.parametrize(
    ("keep", "words"),
    [(torch.detach, "whose memory last shares"), (torch.clone, "still attached"), (lambda x: x.detach() * 1, None)],
)
def test_a_buffer_that_keeps_hold_of_an_input(keep, words):
    x = torch.randn(3, requires_grad=True)
    listed = assumptions(structeq.compare(Remembering(lambda x: x.detach().clone()), Remembering(keep), [x]))
    assert words in listed if words else not listed


def rejects_a_gradient_with_gaps(grad):
    if grad.stride(0) not in (0, grad.size(1)):
        raise ValueError("the rows must follow each other")
    return grad * 2


def rejects_an_expanded_gradient(grad):
    assert grad.is_contiguous()
    return grad * 2


def fails_on_a_transposed_gradient(grad):
    return grad.view(-1).view(grad.shape) * 2


def is_wrong_on_a_gradient_that_it_accepts(grad):
    assert grad.stride(0) != 1
    return grad * (3 if grad.stride(-1) == 2 else 2)


@pytest.mark.parametrize(
    ("backward", "verdict"),
    [
        (rejects_a_gradient_with_gaps, "equivalent"),
        (rejects_an_expanded_gradient, "different"),
        (fails_on_a_transposed_gradient, "different"),
        (is_wrong_on_a_gradient_that_it_accepts, "different"),
    ],
)
def test_a_layout_that_production_rejects_is_listed(backward, verdict):
    class Twice(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * 2

        @staticmethod
        def backward(ctx, grad):
            return backward(grad)

    report = structeq.compare(lambda x: x * 2, Twice, [torch.randn(3, 4, requires_grad=True)])
    assert report.verdict == verdict
    if verdict == "equivalent":
        assert "no output gradient arrives transposed: the check at" in assumptions(report)
