"""The ways in which a training loop may call a program. A proof covers each of them."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Literal

from structeq.ir.graph import Meta, Variable, contiguous_strides

Layout = Literal[
    "contiguous",
    "expanded",  # after `output.sum()`
    "transposed",  # after `output.T`
    "sliced",  # after `cat` along the last axis: the elements of a row are adjacent, and the rows are not
    "sliced along the second axis",
    "with the first two axes swapped",
    "strided",  # after `stack([output, other], -1)`
    "at an offset",  # after `cat` along the first axis
    "expanded along the first axis",  # after `output.sum(0)`
    "expanded along the last axis",  # after `output.sum(-1)`
]

AFTERWARDS = " (after the call)"
FINAL = " (final value)"


@dataclass(frozen=True)
class Way:
    """Each field departs from the ordinary call: one forward, and then its backward, on a new program."""

    has_gradients: bool = True  # or else the call is under `no_grad`
    layout: Layout = "contiguous"  # of the output gradients
    absent: tuple[str, ...] = ()  # outputs that get no gradient
    differentiated: tuple[str, ...] = ()  # variables that require grad, although their examples do not
    frozen: tuple[str, ...] = ()  # the reverse
    accumulates: bool = False  # `.grad` holds the gradient of an earlier step
    other_forward: Literal["", "before", "after"] = ""  # some on other inputs, whose backwards are still to come
    repeats_backward: bool = False  # under `retain_graph`, and the second is compared
    calls: int = 1  # the last of which is compared
    reuses_tensors: bool = False  # each call gets the same tensor objects, with new values
    alternates: bool = False  # the calls before the last are with gradients if it is without, and the reverse
    question: str = ""  # one of `runtime.questions` that is answered with True
    choice: str = ""  # in words, one that no real run can be told to make: an autotuner's, or which replica is read

    @property
    def description(self) -> str:
        """To follow the word "when". Empty for the ordinary call."""
        times = "a second time" if self.calls == 2 else f"{self.calls} times"
        parts = {
            "no gradients are needed": not self.has_gradients,
            f"output gradients arrive {self.layout}": self.layout != "contiguous",
            f"no gradient arrives at {_listed(self.absent)}": self.absent,
            f"requires_grad is set on {_listed(self.differentiated)}": self.differentiated,
            f"requires_grad is off for {_listed(self.frozen)}": self.frozen,
            "gradients accumulate over steps": self.accumulates,
            "earlier forwards still wait for their backwards": self.other_forward == "before",
            "other forwards run before the backward": self.other_forward == "after",
            "the backward runs twice, with retain_graph": self.repeats_backward,
            f"the programs are called {times}": self.calls > 1,
            f"the call before was {'without' if self.has_gradients else 'with'} gradients": self.alternates,
            "the same tensors hold new values": self.reuses_tensors,
            f"{self.question}() is true": self.question,
            self.choice: self.choice,
        }
        return " and ".join(words for words, applies in parts.items() if applies)

    @property
    def needs_algebra(self) -> bool:
        """Whether its graphs hold zeros or terms that structeq put there, so that its proof's level means nothing."""
        return bool(self.absent) or self.accumulates

    @property
    def is_optional(self) -> bool:
        """Whether production may be unfit for it. A proof then lists that it is not called so."""
        return bool(self.frozen) or self.repeats_backward

    @property
    def may_raise(self) -> bool:
        """Whether an exception is no difference. A program that is only for training may raise without gradients."""
        return not self.has_gradients or self.alternates

    @property
    def of_earlier_calls(self) -> Way:
        return dataclasses.replace(self, has_gradients=self.has_gradients != self.alternates)

    @property
    def as_a_first_call(self) -> Way:
        return dataclasses.replace(self, calls=1, reuses_tensors=False, alternates=False, choice="")

    @property
    def without_choice(self) -> Way:
        return dataclasses.replace(self, choice="")

    def with_choice(self, choice: str) -> Way:
        return dataclasses.replace(self, choice=" and ".join(filter(None, (self.choice, choice))))

    def requires_grad(self, variable: Variable) -> bool:
        if not self.has_gradients:
            return variable.requires_grad and variable.kind != "input"
        return variable.name in self.differentiated or (variable.requires_grad and variable.name not in self.frozen)

    def compares(self, result: str) -> bool:
        """Whether a result of the ordinary call is one of this call too."""
        if result.endswith((FINAL, AFTERWARDS)):
            return not self.other_forward
        if result.endswith(".grad"):
            return self.has_gradients and result.removesuffix(".grad") not in self.frozen
        return True


ORDINARY = Way()


def _listed(names: tuple[str, ...]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


def expanded_axes(layout: Layout, rank: int) -> range:
    """The axes along which a gradient in this layout holds one value."""
    axes = range(rank)
    by_layout = {"expanded": axes, "expanded along the first axis": axes[:1], "expanded along the last axis": axes[-1:]}
    return by_layout.get(layout, range(0))


def laid_out(meta: Meta, layout: Layout) -> tuple[Meta, int]:
    """The window through which a gradient of this shape is seen, and the size of the memory beneath it."""
    shape, offset = meta.shape, 0
    if not shape:
        return meta, 1
    if layout == "transposed":
        strides = contiguous_strides(shape[::-1])[::-1]
    elif layout == "sliced":
        strides, offset = contiguous_strides((*shape[:-1], shape[-1] + 2)), 1
    elif layout == "sliced along the second axis" and len(shape) > 1:
        strides = contiguous_strides((shape[0], shape[1] + 2, *shape[2:]))
        offset = strides[1]
    elif layout == "with the first two axes swapped" and len(shape) > 1:
        outer, inner, *others = contiguous_strides((shape[1], shape[0], *shape[2:]))
        strides = (inner, outer, *others)
    elif layout == "strided":
        strides, offset = tuple(2 * stride for stride in contiguous_strides(shape)), 1
    else:
        expanded = expanded_axes(layout, len(shape))
        dense = contiguous_strides(tuple(1 if axis in expanded else size for axis, size in enumerate(shape)))
        strides = tuple(0 if axis in expanded else stride for axis, stride in enumerate(dense))
        offset = meta.numel if layout == "at an offset" else 0
    window = Meta(shape, strides, offset, meta.dtype)
    return window, window.span + offset
