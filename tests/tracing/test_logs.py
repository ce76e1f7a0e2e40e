"""Logs, counters and histories cost no proof, unless a result reads them."""

import logging

import pytest
import torch

import structeq
from tests.oracles import unchecked

X = [torch.randn(3)]
logger = logging.getLogger(__name__)


class Recording(torch.nn.Module):
    def __init__(self, note, factor=lambda self: 2):
        super().__init__()
        self.note, self.factor = note, factor
        self.calls, self.seconds, self.history, self.by_name = 0, 0.0, [], {"loss": []}
        self.register_buffer("steps", torch.zeros(()), persistent=False)

    def forward(self, x):
        self.note(self, x)
        return x * self.factor(self)


def count(self, x):
    self.calls += 1


def report_now_and_then(self, x):
    self.calls += 1
    if self.calls % 100 == 0:
        print(f"call {self.calls}")


def time(self, x):
    self.seconds += 0.1


def count_in_a_tensor(self, x):
    self.steps += 1


def remember(self, x):
    self.history.append(x.mean().item())


def remember_by_name(self, x):
    self.by_name["loss"].append(x.detach().sum())


def print_a_float(self, x):
    mean = float(x.mean())
    print("mean", round(mean, 3), x.numpy())


def log_with_percent(self, x):
    logger.warning("mean %.3f of %d", x.mean().item(), (x > 0).sum().item())
    logger.warning("mean %.3f" % float(x.mean()))  # noqa: UP031


def average(self, x):
    self.calls, self.seconds = self.calls + 1, self.seconds + x.mean().item()
    self.average = self.seconds / self.calls


def log_the_history(self, x):
    self.history.append(x.mean().item())
    logger.info("mean %f, last %f", sum(self.history) / len(self.history), self.history[-1])


HARMLESS = [average, log_the_history, count, report_now_and_then, time, count_in_a_tensor, remember, remember_by_name]


@pytest.mark.parametrize("note", [*HARMLESS, print_a_float, log_with_percent])
def test_what_no_result_reads_costs_no_proof(note):
    production = Recording(note)
    assert structeq.compare(lambda x: x * 2, production, X).verdict == "equivalent"
    assert (production.calls, production.history, production.steps) == (0, [], 0)


@pytest.mark.parametrize(
    ("note", "factor"),
    [
        (count, lambda self: 2 if self.calls < 10_000 else 3),
        (time, lambda self: 2 + (self.seconds > 1000)),
        (count_in_a_tensor, lambda self: 2 + (self.steps > 10_000)),
        (remember, lambda self: 2 if len(self.history) < 10_000 else 3),
        (remember_by_name, lambda self: 2 + len(self.by_name["loss"][10_000:])),
    ],
)
def test_what_a_much_later_call_reads_is_not_proved(note, factor):
    assert unchecked(lambda x: x * 2, Recording(note, factor), X).verdict == "unknown"


def test_a_scheduler_of_torchs_is_state():
    scheduler = torch.optim.lr_scheduler.StepLR(torch.optim.SGD([torch.ones(1, requires_grad=True)], lr=2), 500)

    def production(x):
        scheduler.last_epoch += 1
        return x * (2 if scheduler.last_epoch < 500 else 1)

    assert unchecked(lambda x: x * 2, production, X).verdict == "unknown"


def printed_and_used(x):
    largest = float(x.max())
    print(largest)
    return x * (3 if largest > 100 else 2)


def kept_and_used(x):
    kept_and_used.peak = float(x.max())
    return x * (3 if kept_and_used.peak > 100 else 2)


def written_while_printed(x):
    factor = torch.empty(())
    print(factor.fill_(float(x.max())))
    return x * torch.where(factor > 100, 3, 2)


@pytest.mark.parametrize("production", [printed_and_used, kept_and_used, written_while_printed])
def test_a_number_that_is_also_used_gets_no_made_up_value(production):
    assert unchecked(lambda x: x * 2, production, X).verdict != "equivalent"


def test_anomaly_mode_costs_no_proof_and_stays_on():
    with torch.autograd.set_detect_anomaly(True):
        report = structeq.compare(torch.exp, lambda x: x.exp(), [torch.randn(3, requires_grad=True)])
        assert report.verdict == "equivalent" and torch.is_anomaly_enabled()


def test_a_dict_subclass_is_left_as_it_is():
    class Building(dict):
        def __getitem__(self, key):
            return super().__getitem__(key)()

        def __iter__(self):
            return super().__iter__()

    table = Building(act=torch.nn.ReLU)
    assert structeq.compare(torch.relu, lambda x: table["act"](x), X).verdict == "equivalent"
    assert dict.get(table, "act") is torch.nn.ReLU
