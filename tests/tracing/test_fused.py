"""`reference_for`: each call of a fused op is replaced by its reference."""

import functools
import sys
import textwrap
import types
import uuid

import pytest
import torch

import structeq
from structeq.options import Options
from structeq.pipeline import compare_pair
from structeq.programs.loading import FilePair


@pytest.fixture
def namespace():
    """Ops outlive a test, so each test defines its own."""
    return f"lib_{uuid.uuid4().hex}"


def double(x):
    """Stands for a kernel: capture cannot see through it."""
    return torch.from_numpy(x.detach().numpy() * 2)


def define_double(namespace, name="double"):
    op = torch.library.custom_op(f"{namespace}::{name}", double, mutates_args=(), schema="(Tensor x) -> Tensor")
    op.register_fake(torch.empty_like)
    return op


def compare(reference, production, requires_grad=False):
    return structeq.compare(reference, production, [torch.randn(4, requires_grad=requires_grad)])


def assumptions(report):
    return "\n".join(report.to_dict()["assumptions"])


@pytest.mark.parametrize("spelling", ["custom_op", "packet", "overload"])
def test_library_ops(namespace, spelling):
    op = define_double(namespace)
    packet = getattr(torch.ops, namespace).double
    spellings = {"custom_op": op, "packet": packet, "overload": packet.default}
    structeq.reference_for(spellings[spelling])(lambda x: x * 2)
    for called in spellings.values():
        report = compare(lambda x: x * 2, lambda x, called=called: called(x))
        assert (report.verdict, report.level) == ("equivalent", "structural")
        assert f"{namespace}.double" in assumptions(report)
    assert compare(lambda x: x * 3, lambda x: op(x)).verdict == "different"


def test_an_op_needs_no_fake_implementation_and_keeps_its_defaults(namespace):
    @torch.library.custom_op(f"{namespace}::affine", mutates_args=())
    def affine(x: torch.Tensor, scale: float = 2.0, *, shift: float = 1.0) -> tuple[torch.Tensor, torch.Tensor]:
        return x * scale, x + shift

    structeq.reference_for(affine)(lambda x, scale, *, shift: (x * scale, x + shift))
    assert compare(lambda x: (x * 2, x + 1), lambda x: affine(x)).verdict == "equivalent"
    assert compare(lambda x: (x * 2, x + 1), lambda x: affine(x, shift=3.0)).verdict == "different"


@pytest.mark.parametrize(("factor", "verdict"), [(2, "equivalent"), (3, "different")])
def test_the_backward_registered_with_an_op_is_still_checked(namespace, factor, verdict):
    op = define_double(namespace)
    op.register_autograd(lambda ctx, g: g * factor)
    structeq.reference_for(op)(lambda x: x * 2)
    assert compare(lambda x: x * 2, lambda x: op(x), requires_grad=True).verdict == verdict


def test_a_functions_backward_is_autograds_of_the_reference():
    class Double(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return double(x)

        @staticmethod
        def backward(ctx, g):
            return double(g)

    early_alias = Double.apply
    structeq.reference_for(Double)(lambda x: x * 2)
    for production in (lambda x: Double.apply(x), lambda x: early_alias(x)):
        report = compare(lambda x: x * 2, production, requires_grad=True)
        assert report.verdict == "equivalent"
        assert "x.grad" in report.to_dict()["proved"]
        assert "Double" in assumptions(report)
    assert compare(lambda x: x * 3, early_alias, requires_grad=True).verdict == "different"


@pytest.mark.parametrize(("factor", "verdict"), [(1, "equivalent"), (2, "different")])
def test_the_function_around_a_callable_is_still_checked(factor, verdict):
    def kernel(x):
        return double(x)

    class Double(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return kernel(x)

        @staticmethod
        def backward(ctx, g):
            return kernel(g) * factor

    structeq.reference_for(kernel)(lambda x: x * 2)
    assert compare(lambda x: x * 2, Double.apply, requires_grad=True).verdict == verdict


class Launcher:
    def __call__(self, x):
        return double(x)

    def run(self, x):
        return double(x)


KERNELS = {
    "function": lambda: lambda x: double(x),
    "object": Launcher,
    "method": lambda: Launcher().run,
    "partial": lambda: functools.partial(double),
    "builtin": lambda: {"x": None}.pop,  # a new builtin object, which fails if it is ever run
}
ROUTES = {
    "closure": lambda kernel: lambda x: kernel(x),
    "alias": lambda kernel: eval("lambda x: alias(x)", {"alias": kernel}),
    "attribute": lambda kernel: (lambda holder: lambda x: holder.run(x))(types.SimpleNamespace(run=kernel)),
    "table": lambda kernel: (lambda table: lambda x: table["fast"][0](x))({"fast": [kernel]}),
    "tuple": lambda kernel: (lambda kernels: lambda x: kernels[0](x))((kernel,)),
    "default": lambda kernel: lambda x, run=kernel: run(x),
    "partial": lambda kernel: (lambda bound: lambda x: bound(x))(functools.partial(kernel)),
}


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("kind", ["function", "builtin"])
def test_callables_however_they_are_reached(kind, route):
    kernel = KERNELS[kind]()
    production = ROUTES[route](kernel)
    structeq.reference_for(kernel)(lambda x: x * 2)
    assert compare(lambda x: x * 2, production).verdict == "equivalent"


@pytest.mark.parametrize("kind", ["function", "object", "method", "partial"])
def test_a_reference_replaces_its_own_target_and_only_during_a_comparison(kind):
    kernel, other, calls = KERNELS[kind](), KERNELS[kind](), []
    structeq.reference_for(kernel)(lambda x: (calls.append(None), x * 2)[1])
    assert compare(lambda x: x * 2, lambda x: kernel(x)).verdict == "equivalent"
    assert compare(lambda x: x * 2, lambda x: other(x)).verdict == "unknown"
    calls.clear()
    assert kernel(torch.ones(1)).tolist() == [2]
    assert not calls


@pytest.mark.parametrize("as_op", [False, True])
def test_mutating_targets(namespace, as_op):
    def add_into(out: torch.Tensor, x: torch.Tensor) -> None:
        out.numpy()[...] += x.numpy()

    kernel = torch.library.custom_op(f"{namespace}::add_into", add_into, mutates_args=["out"]) if as_op else add_into

    @structeq.reference_for(kernel)
    def _(out, x):
        out.add_(x)

    def production(x, copies=True):
        out = x.clone() if copies else x
        kernel(out[:2], x[2:])
        return out

    def reference(x):
        return torch.cat([x[:2] + x[2:], x[2:]])

    assert compare(reference, production).verdict == "equivalent"
    assert compare(reference, lambda x: production(x, copies=False)).verdict == "different"


def test_nested_references_are_listed_and_unused_ones_are_not(namespace):
    inner, unused = define_double(namespace, "inner"), define_double(namespace, "unused")

    def outer(x):
        return double(double(x))

    structeq.reference_for(outer)(lambda x: inner(inner(x)))
    structeq.reference_for(inner)(lambda x: x * 2)
    structeq.reference_for(unused)(lambda x: x * 2)
    report = compare(lambda x: x * 4, lambda x: outer(x))
    assert report.verdict == "equivalent"
    assert "inner" in assumptions(report) and "outer" in assumptions(report)
    assert "unused" not in assumptions(report)


def test_a_reference_that_calls_its_target_is_an_error(namespace):
    op = define_double(namespace)
    structeq.reference_for(op)(lambda x: op(x))
    with pytest.raises(structeq.StructeqError, match="itself"):
        compare(lambda x: x * 2, lambda x: op(x))


def test_the_target_must_be_callable():
    with pytest.raises(structeq.StructeqError, match="mylib::op"):
        structeq.reference_for("mylib::op")


def test_an_op_with_no_reference_matches_only_itself(namespace):
    op = define_double(namespace)
    assert compare(lambda x: op(x) + 1, lambda x: 1 + op(x)).verdict == "equivalent"
    assert compare(lambda x: x * 2, lambda x: op(x)).verdict == "unknown"
    assert compare(lambda x: x * 3, lambda x: op(x)).verdict == "different"


def test_the_printed_registration_unblocks_the_proof(namespace):
    op = define_double(namespace)
    lines = str(compare(lambda x: x * 2, lambda x: op(x))).splitlines()
    start = next(index for index, line in enumerate(lines) if "@structeq.reference_for" in line)
    registration = textwrap.dedent("\n".join(lines[start : start + 3]))
    assert f"torch.ops.{namespace}.double" in registration
    exec(registration.replace("...", "return x * 2"), {"structeq": structeq, "torch": torch})
    assert compare(lambda x: x * 2, lambda x: op(x)).verdict == "equivalent"


@pytest.mark.parametrize("place", ["ref.py", "prod.py", "extra.py", "sibling.py"])
def test_registrations_in_files_last_for_one_comparison(write, namespace, place):
    definition = f"""
        @torch.library.custom_op("{namespace}::double", mutates_args=())
        def double(x: torch.Tensor) -> torch.Tensor:
            return torch.from_numpy(x.numpy() * 2)
        double.register_fake(torch.empty_like)
    """
    write("library.py", definition)
    sources = {
        "ref.py": "def forward(x):\n    return x * 2\ndef get_inputs():\n    return [torch.randn(4)]\n",
        "prod.py": f"import sibling\ndef forward(x):\n    return torch.ops.{namespace}.double(x)\n",
        "extra.py": "",
        "sibling.py": "",
    }
    sources[place] += f"import structeq\nstructeq.reference_for(torch.ops.{namespace}.double)(lambda x: x * 2)\n"
    reference, production, extra, _ = (write(name, f"import library\n{text}") for name, text in sources.items())
    for _ in range(2):
        report = structeq.compare_files(reference, production, with_files=[extra])
        assert report.verdict == "equivalent"
        assert place in assumptions(report)
    op = define_double(namespace)
    assert compare(lambda x: x * 2, lambda x: op(x)).verdict == "unknown"


def test_a_registration_in_production_applies_to_the_reference(write):
    write("kernels.py", "def double(x):\n    return 3 * x - x")
    reference = """
        from kernels import double
        def forward(x):
            return double(x)
        def get_inputs():
            return [torch.randn(4)]
    """
    production = """
        import kernels, structeq
        structeq.reference_for(kernels.double)(lambda x: x * 2)
        def forward(x):
            return kernels.double(x)
    """
    assert structeq.compare_files(write("ref.py", reference), write("prod.py", production)).level == "structural"


def test_a_librarys_registrations_last_for_the_process(write, namespace, monkeypatch):
    library = """
        import structeq
        def double(x):
            return torch.from_numpy(x.numpy() * 2)
        structeq.reference_for(double)(lambda x: x * 2)
    """
    monkeypatch.syspath_prepend(write(f"library/{namespace}.py", library).parent)
    reference = write("pair/ref.py", "def forward(x):\n    return x * 2\ndef get_inputs():\n    return [torch.ones(4)]")
    production = write("pair/prod.py", f"from {namespace} import double\ndef forward(x):\n    return double(x)")
    assert compare_pair(FilePair(reference, production, [], {}), Options()).verdict == "equivalent"  # in this process
    assert compare(lambda x: x * 2, sys.modules.pop(namespace).double).verdict == "equivalent"


def test_an_op_that_fills_an_empty_buffer_matches_itself():
    @torch.library.custom_op("structeq_tests::fill_doubled", mutates_args=["out"])
    def fill_doubled(x: torch.Tensor, out: torch.Tensor) -> None:
        out.copy_(x * 2)

    def program(x):
        out = torch.empty_like(x)
        fill_doubled(x, out)
        return out + 1

    report = structeq.compare(program, program, [torch.randn(3)])
    assert report.level == "structural" and "fills any empty buffer" in str(report)
