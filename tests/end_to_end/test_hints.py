"""Cut points and lemmas: each is proved or listed, and none makes a verdict wrong."""

import re

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.tensor import Partial
from torch.utils.checkpoint import checkpoint

import structeq
from structeq import cut_point, lemma
from structeq.diagnose.refute import SearchResult, counterexamples
from structeq.errors import LoadError, Rejected
from structeq.logic.prover import Open, Proof
from structeq.options import Options
from structeq.pipeline import compare_pair, hinting, lemma_calls, proving
from structeq.programs.loading import FilePair, ObjectPair
from structeq.programs.program import Hooks
from structeq.report import Report
from structeq.search.merges import Merges

N = 130


@pytest.fixture(autouse=True)
def short_searches(monkeypatch):
    monkeypatch.setattr(counterexamples, "_MAX_TRIALS", 12)


@pytest.fixture
def blind_search(monkeypatch):
    """It proposes no pair, as when samples mislead it. So what an op with no rule reads must be marked."""
    monkeypatch.setattr(Merges, "for_a_block", lambda self, block, sweep: None)


@pytest.fixture
def only_with_hints(monkeypatch):
    """The proof without lemmas is not tried, so the verdict shows whether they were used."""
    tries = hinting.Hinted._tries

    def with_lemmas_alone(self, case, with_lemmas):
        assert with_lemmas is not None
        return (entry for entry in tries(self, case, with_lemmas) if entry.reading is with_lemmas)

    monkeypatch.setattr(hinting.Hinted, "_tries", with_lemmas_alone)


def compare(reference, production, *inputs, **options):
    return structeq.compare(reference, production, list(inputs), **options).to_dict()


def unchecked(reference, production, *inputs):
    """With no sample and no replay to hide a false proof."""
    pair = ObjectPair(reference, production, list(inputs), Hooks(), None)
    return Report(compare_pair(pair, Options(checks_proofs=False, blames=False))).to_dict()


def trained(*shape):
    return torch.randn(*shape, requires_grad=True)


def reasons(report):
    return "\n".join(entry["reason"] for entry in report["obstacles"])


def det(m):
    return torch.linalg.det(m)


def det_by_hand(m):
    return m[:, 0, 0] * m[:, 1, 1] - m[:, 0, 1] * m[:, 1, 0]


class Det(torch.autograd.Function):
    @staticmethod
    def forward(ctx, m):
        ctx.save_for_backward(m)
        return det_by_hand(m)

    @staticmethod
    def backward(ctx, grad):
        (m,) = ctx.saved_tensors
        cofactors = torch.stack([m[:, 1, 1], -m[:, 1, 0], -m[:, 0, 1], m[:, 0, 0]], 1)
        return (grad[:, None] * cofactors).view(-1, 2, 2)


def regular(m):
    """At a singular matrix, autograd's gradient of the determinant is not that of the formula."""
    return m.tanh() + 3 * torch.eye(2)


def volume(m):
    return det(regular(m))


def volume_by_hand(m):
    return Det.apply(regular(m))


def silu(x):
    return F.silu(x)


def silu_by_hand(x):
    return x * torch.sigmoid(x)


def test_hints_change_nothing_in_a_real_run():
    x = trained(3)
    assert cut_point(x, "x") is x
    marked = lemma(lambda x: 1 / 0)(silu_by_hand)
    assert torch.equal(marked(x), silu_by_hand(x))
    compiled = torch.compile(lambda x: cut_point(marked(x), "h") + 1, fullgraph=True, backend="eager")
    assert torch.equal(compiled(x), silu_by_hand(x) + 1)


def test_hints_leave_the_graph_as_it_is():
    def graph(function, mark):
        return structeq.capture(lambda x: mark(function(x), "h").tanh(), [trained(3)]).code

    assert graph(lemma(silu)(silu_by_hand), cut_point) == graph(silu_by_hand, lambda tensor, name: tensor)


def test_a_misuse_is_named():
    with pytest.raises(LoadError, match="got the class Det"):
        lemma(det)(Det)
    with pytest.raises(LoadError, match="takes a tensor and a name, and got a str and a Tensor"):
        compare(silu, lambda x: cut_point("x", x), torch.randn(3))


# Cut points.


def layers(first, mark, depth=2, wrap=lambda layer, x: layer(x)):
    def layer(x):
        return torch.linalg.matrix_exp(mark(first(x), "h")).tanh()

    def program(x):
        for _ in range(depth):
            x = wrap(layer, x)
        return x

    return program


def product(x):
    return x * (x + 1)


def expanded(x):
    return x * x + x


def unmarked(tensor, name):
    return tensor


def test_a_cut_point_in_each_layer_gives_a_proof(blind_search):
    x = torch.randn(N, 2, 2)
    assert compare(layers(product, unmarked), layers(expanded, unmarked), x)["verdict"] == "unknown"
    report = compare(layers(product, cut_point), layers(expanded, cut_point), x)
    assert (report["level"], report["hints"]) == ("algebraic", [])
    assert [name for name in report["compared"] if "cut" in name] == []


@pytest.mark.parametrize("recomputes", [False, True])
def test_a_cut_point_marks_the_gradient_too(blind_search, recomputes):
    def program(after, wrap):
        def layer(x):
            return cut_point(after(cut_point(torch.linalg.matrix_exp(x), "e")), "h")

        return lambda x: wrap(layer, wrap(layer, x))

    def call(layer, x):
        return layer(x)

    wrap = (lambda layer, x: checkpoint(layer, x, use_reentrant=False)) if recomputes else call
    report = compare(program(product, call), program(expanded, wrap), trained(3, 2, 2))
    assert (report["verdict"], report["hints"]) == ("equivalent", [])


def test_a_hand_written_backward_marks_a_gradient_by_its_name(blind_search):
    def reference(x):
        return product(cut_point(torch.linalg.matrix_exp(x), "e"))

    def production(mark):
        class Expanded(torch.autograd.Function):
            @staticmethod
            def forward(ctx, e):
                ctx.save_for_backward(e)
                return expanded(cut_point(e, "e"))

            @staticmethod
            def backward(ctx, grad):
                return mark(grad * (2 * ctx.saved_tensors[0] + 1), "e.grad")

        return lambda x: Expanded.apply(torch.linalg.matrix_exp(x))

    assert compare(reference, production(unmarked), trained(3, 2, 2))["verdict"] == "unknown"
    assert compare(reference, production(cut_point), trained(3, 2, 2))["verdict"] == "equivalent"


def test_a_cut_point_on_a_view_reaches_its_memory(blind_search):
    def production(x):
        h = expanded(x.mT.contiguous())
        cut_point(h.mT, "h")
        return torch.linalg.matrix_exp(h)

    def reference(x):
        return torch.linalg.matrix_exp(cut_point(product(x), "h").mT)

    assert compare(reference, production, torch.randn(N, 3, 3))["verdict"] == "equivalent"


def test_a_false_cut_point_decides_nothing():
    def reference(x):
        return cut_point(product(x), "h") * 2

    x = trained(N)
    report = unchecked(reference, lambda x: cut_point(2 * expanded(x), "h"), x)
    assert report["verdict"] == "equivalent"
    assert re.search("the cut point 'h' at .*test_hints.py.* was not proved", report["hints"][0])
    assert unchecked(reference, lambda x: cut_point(expanded(x) + 1e-3, "h") * 2, x)["verdict"] == "different"


def test_a_false_cut_point_does_not_prove_the_next():
    def program(shift):
        return lambda x: cut_point(cut_point(x + shift, "first").exp(), "second")

    report = unchecked(program(1), program(2), torch.randn(N))
    assert report["verdict"] == "different"
    assert "'second'" in report["hints"][1]


def test_a_nan_at_a_cut_point_stays_in_the_domain():
    def reference(x):
        return torch.where(x > 0, cut_point(x.sqrt(), "root"), 0)

    def production(x):
        return cut_point(x.sqrt(), "root") * (x > 0)

    assert unchecked(reference, production, torch.randn(N))["verdict"] == "different"


def test_no_hint_hides_the_sign_of_a_zero():
    def program(difference):
        return lambda x, y: (1 / cut_point(difference(x, y), "divisor")).sigmoid()

    marked = lemma(torch.sub)(lambda x, y: -(y - x))
    assert unchecked(program(torch.sub), program(marked), *torch.randn(2, N))["verdict"] == "different"


def test_no_hint_is_used_beside_a_fixed_nan():
    table = torch.randn(N).log()
    report = compare(lambda x: cut_point(x + table, "h") > 0, lambda x: cut_point(table + x, "h") > 0, torch.randn(N))
    assert report["hints"] == ["no hint is used: a fixed tensor holds a NaN"]


@pytest.mark.parametrize(
    ("production", "message"),
    [
        (lambda x: expanded(x), "production marks no tensor with that name"),
        (lambda x: cut_point(expanded(x).flatten(), "h").view(2, 3), r"is float32\[2, 3\], and .* is float32\[6\]"),
        (lambda x: cut_point(cut_point(expanded(x), "h") + 0, "h"), "number 1 in the reference and 2 in production"),
    ],
)
def test_cut_points_that_do_not_pair_are_named(production, message):
    report = compare(lambda x: cut_point(product(x), "h"), production, torch.randn(2, 3))
    assert report["verdict"] == "equivalent"
    assert len(report["hints"]) == 1 and re.search(message, report["hints"][0])


def test_rounding_before_a_cut_point_is_still_listed():
    report = compare(
        lambda x: cut_point(product(x), "h").tanh(),
        lambda x: cut_point(expanded(x).bfloat16(), "h").float().tanh(),
        torch.randn(N),
    )
    assert (report["hints"], [entry["kind"] for entry in report["numerics"]]) == ([], ["rounding"])


# Lemmas.


def test_a_lemma_that_is_not_proved_is_named_unless_it_is_assumed():
    def verdict(assumed):
        marked = lemma(volume, assumed=assumed)(volume_by_hand)
        return compare(lambda m: volume(2 * m).sin(), lambda m: marked(m + m).sin(), trained(N, 2, 2))

    report = verdict(assumed=False)
    assert report["verdict"] == "unknown"
    assert "the lemma for volume_by_hand is not proved for m float32[130, 2, 2]" in reasons(report)
    report = verdict(assumed=True)
    assert report["verdict"] == "equivalent"
    assert any(
        re.search("volume_by_hand computes what volume does, with the same gradients.* assumed", text)
        for text in report["assumptions"]
    )


def test_a_lemma_is_proved_once_for_each_signature(only_with_hints, monkeypatch):
    settled, settle = [], lemma_calls.LemmaCalls._settled
    monkeypatch.setattr(lemma_calls.LemmaCalls, "_settled", lambda *args: settled.append(args) or settle(*args))

    def program(activation):
        return lambda x, w: activation(activation(activation(x @ w) @ w + x) @ w[:, :3])

    report = compare(program(silu), program(lemma(silu, assumed=True)(silu_by_hand)), trained(2, N), trained(N, N))
    assert (report["verdict"], report["assumptions"], len(settled)) == ("equivalent", [], 2)


def test_a_proved_lemma_gives_a_proof_that_the_search_misses(blind_search):
    x = trained(3, 2, 2)

    def program(first):
        return lambda x: torch.linalg.matrix_exp(first(torch.linalg.matrix_exp(x)))

    assert compare(program(product), program(expanded), x)["verdict"] == "unknown"
    assert compare(program(product), program(lemma(product)(expanded)), x)["verdict"] == "equivalent"


def test_a_lemma_passes_on_its_assumptions_and_numerics(only_with_hints):
    @lemma(lambda x: x / 3**0.5)
    def scaled(x):
        return (x * 0.57735026).bfloat16().float()

    report = compare(lambda x: (x / 3**0.5).exp(), lambda x: scaled(x).exp(), torch.randn(N))
    assert ["0.57735026" in entry["production"]["source"] for entry in report["numerics"]] == [True]
    assert any(text.startswith("in the lemma for scaled") and "0.57735026" in text for text in report["assumptions"])


class WrongBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return silu_by_hand(x)

    @staticmethod
    def backward(ctx, grad):
        return grad * torch.sigmoid(ctx.saved_tensors[0])


class NeedsStrides(WrongBackward):
    @staticmethod
    def backward(ctx, grad):
        (x,) = ctx.saved_tensors
        return torch.ops.aten.silu_backward(grad.as_strided(x.shape, x.stride()), x)


def overwrites(x):
    return x.mul_(torch.sigmoid(x))


def draws(x):
    return silu_by_hand(x) + 0 * torch.rand_like(x)


@pytest.mark.parametrize(
    "function", [lambda x: x * torch.sigmoid(1.01 * x), WrongBackward.apply, NeedsStrides.apply, draws]
)
def test_an_assumed_lemma_hides_no_fault(function):
    report = unchecked(lambda x: silu(x + 1), lambda x: lemma(silu, assumed=True)(function)(x + 1), trained(2, N))
    assert report["verdict"] == "different"


def test_a_lemma_hides_no_write_and_no_alias():
    def program(function):
        def forward(x):
            h = x + 1
            return function(h).add_(1) + h

        return forward

    x = torch.randn(N)
    assert unchecked(program(silu), program(lemma(silu)(overwrites)), x)["verdict"] == "different"
    assert unchecked(program(torch.clone), program(lemma(torch.clone)(lambda x: x)), x)["verdict"] == "different"


def test_a_lemma_covers_what_both_functions_write(only_with_hints):
    def step(w, g):
        w.sub_(product(g))

    def program(update):
        return lambda w, g: (update(w, g.tanh()), w.sum())[1]

    report = compare(
        program(step), program(lemma(step)(lambda w, g: [w.sub_(expanded(g)), None][1])), *torch.randn(2, N)
    )
    assert report["verdict"] == "equivalent"


def test_a_refuted_lemma_is_not_used_although_it_is_assumed():
    marked = lemma(det, assumed=True)(lambda m: det_by_hand(m).abs())
    report = compare(lambda m: det(m @ m.mT), lambda m: marked(m @ m.mT), torch.randn(N, 2, 2))
    assert report["verdict"] == "unknown"
    assert re.search(r"the lemma for <lambda> is false .* output\[\d+\] is -", reasons(report))


def test_a_lemma_that_is_refuted_at_one_signature_is_assumed_at_no_other(monkeypatch):
    search = lemma_calls.on_graphs_alone

    def only_if_small(case, ignore_kinks):
        is_small = case.reference.variables[0].meta.numel < N
        return search(case, ignore_kinks) if is_small else SearchResult(too_large=True)

    monkeypatch.setattr(lemma_calls, "on_graphs_alone", only_if_small)
    marked = lemma(det, assumed=True)(lambda m: det_by_hand(m).abs())
    inputs = torch.randn(N, 2, 2), torch.randn(8, 2, 2)
    report = compare(
        lambda a, b: (det(a @ a.mT), det_by_hand(b).abs()), lambda a, b: (marked(a @ a.mT), marked(b)), *inputs
    )
    assert report["verdict"] == "unknown"


def test_an_assumed_lemma_is_searched_where_it_is_too_large_to_run():
    marked = lemma(silu, assumed=True)(lambda x: x * torch.sigmoid(1.7 * x))
    assert structeq.compare(silu, marked, lambda: [torch.randn(1 << 16, 1 << 16)]).verdict == "different"


def test_a_disputed_step_in_a_lemma_is_reported(monkeypatch):
    def disputing(reference, production, matching, ignore_kinks):
        return Proof(open=[Open("disputed", ["output"], None, None)])

    monkeypatch.setattr(proving, "prove", disputing)
    report = compare(product, lemma(product, assumed=True)(expanded), torch.randn(N))
    assert report["verdict"] == "unknown" and "a bug in structeq" in reasons(report)


def test_a_false_lemma_costs_no_proof():
    marked = lemma(lambda x: x + 1)(expanded)
    report = compare(product, marked, torch.randn(N))
    assert report["verdict"] == "equivalent"
    assert "the lemma for expanded is false" in report["hints"][0]


def root(x):
    return x.sqrt()


def masked(x):
    return x.masked_fill(torch.arange(N) < 3, -torch.inf)


@pytest.mark.parametrize(
    ("before", "readable", "function", "after"),
    [
        # The readable function gives NaN where the marked one does not, and the reference goes on from there.
        (lambda x: x, lambda x: x.sqrt() ** 2, lambda x: x * 1.0, lambda y: torch.where(y > -1, y, 5.0)),
        # The reverse.
        (lambda x: x, lambda x: x * 1.0, lambda x: x.sqrt() ** 2, lambda y: torch.where(y > -1, y, 5.0)),
        # They differ at a NaN, or at an infinity, that they are given.
        (root, lambda x: x.sum() * 0 + x, lambda x: x + x * 0, lambda y: torch.where(y > -1, y, 5.0)),
        (root, lambda x: (x > 1).float(), lambda x: 1 - (x <= 1).float(), lambda y: y),
        (masked, torch.exp, lambda x: torch.exp(2 * x - x), lambda y: y),
        (lambda x: -masked(x), torch.sigmoid, lambda x: torch.sigmoid(2 * x - x), lambda y: y),
    ],
)
def test_a_lemma_is_not_used_outside_its_domain(before, readable, function, after):
    marked = lemma(readable)(function)
    report = unchecked(lambda x: after(readable(before(x))), lambda x: after(marked(before(x))), torch.randn(N))
    assert report["verdict"] == "different"


def test_a_lemma_takes_masked_scores_and_divisors(only_with_hints):
    @lemma(lambda x: x.softmax(-1))
    def softmax(x):
        weights = (x - x.amax(-1, keepdim=True)).exp()
        return weights * (1 / weights.sum(-1, keepdim=True))

    @lemma(lambda x: x / x.sum())
    def shares(x):
        return x * (1 / x.sum())

    x = torch.randn(2, N)
    assert compare(lambda x: masked(x).softmax(-1), lambda x: softmax(masked(x)), x)["verdict"] == "equivalent"
    assert compare(lambda x: (y := x + 1) / y.sum(), lambda x: shares(x + 1), x)["verdict"] == "equivalent"


@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_lemma_on_a_method_covers_its_weights_and_draws_under_a_checkpoint(only_with_hints, reentrant):
    class Model(torch.nn.Linear):
        def block(self, x):
            return F.dropout(silu(x @ self.weight), 0.5) + self.bias

        def forward(self, x):
            return self.block(x.tanh()).tanh()

    class ModelNew(Model):
        @lemma(Model.block)
        def block(self, x):
            return F.dropout(silu_by_hand(x @ self.weight), 0.5) + self.bias

        def forward(self, x):
            return checkpoint(super().forward, x, use_reentrant=reentrant)

    report = compare(Model(4, 4), ModelNew(4, 4), trained(N, 4))
    assert (report["verdict"], report["hints"]) == ("equivalent", [])


def test_a_lemma_waives_no_kink():
    marked = lemma(lambda x: (x > 0) * 1.0)(lambda x: (x >= 0) * 1.0)
    report = compare(lambda x: (x.relu() > 0) * 1.0, lambda x: marked(x.relu()), torch.randn(N), ignore_kinks=True)
    assert report["verdict"] == "different"


def test_a_lemma_may_rest_on_one_inside_it():
    inner = lemma(volume, assumed=True)(volume_by_hand)
    outer = lemma(lambda m: product(volume(m)))(lambda m: expanded(inner(m)))
    report = compare(lambda m: product(volume(m)), outer, trained(3, 2, 2))
    assert (report["verdict"], report["hints"]) == ("equivalent", [])
    assert sum("is assumed" in text for text in report["assumptions"]) == 1


@pytest.mark.parametrize(
    ("readable", "problem"),
    [
        (lambda m: det(m).double(), r"its output is float32\[3\], and that of <lambda> is float64\[3\]"),
        (lambda m, k: det(m), "<lambda> cannot be traced on its arguments: TypeError"),
        (lambda m: det(m) if m.sum() > 0 else -det(m), "<lambda> branches on data"),
    ],
)
def test_a_lemma_that_cannot_be_checked_says_why(readable, problem):
    report = compare(det, lemma(readable, assumed=True)(det_by_hand), torch.randn(3, 2, 2))
    assert report["verdict"] == "unknown"
    assert re.search(f"the lemma for det_by_hand cannot be checked: {problem}", reasons(report))


def test_a_lemma_hides_no_tensor_that_the_function_closes_over():
    def production(m, scale):
        return lemma(det, assumed=True)(lambda m: det_by_hand(m) * scale)(m)

    report = unchecked(lambda m, scale: det(m), production, torch.randn(3, 2, 2), torch.ones(3))
    assert report["verdict"] == "different"


def test_the_readable_function_cannot_change_the_program():
    state = {"factor": 2}

    def readable(x):
        state["factor"] = 1
        return product(x)

    marked = lemma(readable)(expanded)
    assert unchecked(product, lambda x: marked(x) * state["factor"], torch.randn(N))["verdict"] == "different"
    assert state == {"factor": 2}


def test_a_lemma_holds_on_each_rank(only_with_hints):
    marked = lemma(product)(expanded)

    def production(x):
        h = x.clone()
        dist.all_reduce(h)
        return torch.linalg.matrix_exp(cut_point(marked(h), "h"))

    def reference(x):
        return torch.linalg.matrix_exp(cut_point(product(x), "h"))

    report = compare(reference, production, torch.randn(4, 2, 2), mesh={"tp": 2}, placements={"x": [Partial()]})
    assert (report["verdict"], report["hints"]) == ("equivalent", [])


# Files.

REFERENCE = """
    import structeq

    def forward(x):
        h = x * (x + 1)
        d = torch.linalg.det(h)
        return d.tanh()

    def get_inputs():
        return [torch.randn(130, 2, 2)]
"""


def compare_files(reference, production, **options):
    return Report(compare_pair(FilePair(reference, production, (), {}), Options(**options))).to_dict()


def test_untrusted_code_may_hint_but_not_assume(write):
    source = """
        from structeq import lemma

        @lemma(lambda x: x * (x + 1), assumed={})
        def expanded(x):
            return x * x + x

        def forward(x):
            return torch.linalg.det(expanded(x)).tanh()
    """
    reference = write("ref.py", REFERENCE)
    assert compare_files(reference, write("prod.py", source.format(False)), untrusted=True)["passed"]
    with pytest.raises(Rejected, match="production assumes a lemma for expanded"):
        compare_files(reference, write("assuming.py", source.format(True)), untrusted=True)


def test_following_the_advice_for_a_cut_point_gives_a_proof(write, blind_search):
    source = REFERENCE.replace("h = x * (x + 1)", "y = x * x + x").replace("det(h)", "det(y)")
    paths = [write("ref.py", REFERENCE), write("prod.py", source)]
    (obstacle,) = compare_files(*paths)["obstacles"]
    advice = re.findall(r"`(.*?)` after (\S+):(\d+)", obstacle["next_step"])
    assert [file for _, file, _ in advice] == list(map(str, paths))
    for (code, _, line), path in zip(advice, paths):
        lines = path.read_text().splitlines()
        lines.insert(int(line), f"    {code}")
        path.with_stem(f"hinted_{path.stem}").write_text("\n".join(lines))
    assert compare_files(*(path.with_stem(f"hinted_{path.stem}") for path in paths))["verdict"] == "equivalent"


def test_following_the_advice_for_a_lemma_gives_a_proof(write):
    by_hand = "main = h[:, 0, 0] * h[:, 1, 1]\n        d = main - h[:, 0, 1] * h[:, 1, 0]"
    reference = write("ref.py", REFERENCE)
    production = write("prod.py", REFERENCE.replace("d = torch.linalg.det(h)", by_hand))
    (obstacle,) = compare_files(reference, production)["obstacles"]
    assert re.fullmatch(
        r"these two values were not shown equal, and linalg_det at \S+:6 has no rule", obstacle["reason"]
    )
    pattern = r"Copy \S+ref.py:(\d+) into a function `readable`, and move \S+prod.py:(\d+)-(\d+) into .* under `(.*)`"
    *numbers, decorator = re.search(pattern, obstacle["next_step"]).groups()
    copied, first, last = (int(number) - 1 for number in numbers)
    theirs, own = reference.read_text().splitlines(), production.read_text().splitlines()
    functions = ["def readable(h):", theirs[copied], "    return d", decorator, "def step(h):", *own[first : last + 1]]
    hinted = write(
        "hinted.py", "\n".join([*own[:first], "    d = step(h)", *own[last + 1 :], *functions, "    return d"])
    )
    assert compare_files(reference, hinted)["verdict"] == "equivalent"
