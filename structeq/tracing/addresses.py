"""What `Tensor.data_ptr()` returns while a program is traced: a place in a memory whose address is unknown."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import torch

from structeq.errors import CaptureError
from structeq.gpu import host_tensors
from structeq.ir.graph import Meta
from structeq.tracing.memory import Memory, Window

RAW_MEMORY_FIX = "register a plain PyTorch version of the kernel with @structeq.reference_for"

OFFSET_BITS = 44
"""Where an address must be a number, as in a table of pointers, these are its offset. The others number its memory."""

_ALIGNMENT = 256  # bytes, which cudaMalloc and torch's allocator on top of it guarantee


class _Entry(NamedTuple):
    window: Window
    owner: weakref.ref[torch.Tensor]  # that keeps the memory allocated
    call: int | None  # in which the address was last taken. None if the memory outlasts calls


class Addresses:
    """The memories whose addresses have been taken."""

    def __init__(self, refuse: Callable[[CaptureError], CaptureError], assume: Callable[[str], None]) -> None:
        self._refuse, self.assume = refuse, assume
        self._numbers: dict[Memory, int] = {}
        self._entries: dict[int, _Entry] = {}
        self._call: int | None = None
        self.were_taken = False  # in this call

    def start_call(self) -> None:
        self._call, self.were_taken = (self._call or 0) + 1, False

    def of(self, tensor: torch.Tensor, window: Window, outlasts_calls: bool) -> Address:
        number = self.number_of(window, tensor if tensor._base is None else tensor._base, outlasts_calls)
        self.were_taken = True
        if (on_the_host := host_tensors.current()) and (origin := on_the_host.origin_of(tensor)):
            self.assume(f"no kernel gets the address of the tensor that {origin} puts on the CPU")
        return Address(self, number, window.meta.offset * window.meta.dtype.itemsize)

    def number_of(self, window: Window, owner: torch.Tensor, outlasts_calls: bool = False) -> int:
        number = self._numbers.setdefault(window.memory, len(self._numbers) + 1)
        known = self._entries.get(number)
        kept = known.owner if known and known.owner() is not None else weakref.ref(owner)
        self._entries[number] = _Entry(window, kept, None if outlasts_calls else self._call)
        return number

    def window_of(self, number: int) -> Window:
        """On the memory that a kernel reaches through an address, from its start."""
        if (entry := self._entries.get(number)) is None:
            raise CaptureError("it makes a pointer of an integer that is no tensor's address")
        if entry.owner() is None or entry.call not in (None, self._call):
            raise CaptureError("it uses the address of a tensor that may have been freed", fix="keep the tensor")
        meta = entry.window.meta
        return Window(entry.window.memory, Meta(meta.shape, meta.strides, 0, entry.window.memory.layout.dtype), None)

    def refuse(self, problem: str, fix: str | None = None) -> NoReturn:
        raise self._refuse(CaptureError(problem, fix=fix))


@functools.total_ordering
class Address:
    """It is no subclass of int, because C code would then take it for a pointer."""

    def __init__(self, book: Addresses, memory: int, offset: int) -> None:
        self._book, self.memory, self.offset = book, memory, offset

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return int

    def as_number(self) -> int:
        self._book.assume("an address is used only as a pointer, and its tensor stays where it is")
        return (self.memory << OFFSET_BITS) + self.offset

    def __index__(self) -> NoReturn:
        self._book.refuse("Tensor.data_ptr() hands memory to a kernel that capture cannot see", RAW_MEMORY_FIX)

    __int__ = __index__

    def __add__(self, other: Any) -> Any:
        if isinstance(other, torch.Tensor):
            return other + self.as_number()
        return Address(self._book, self.memory, self.offset + other) if type(other) is int else NotImplemented

    __radd__ = __add__

    def __sub__(self, other: Any) -> Any:
        return self.offset - self._offset_of(other) if type(other) is Address else self + -other

    def __mod__(self, divisor: int) -> int:
        if type(divisor) is not int or divisor <= 0 or _ALIGNMENT % divisor:
            self._book.refuse(f"an address modulo {divisor} depends on the allocator")
        self._book.assume("each storage is aligned as CUDA aligns it, and each input lies in it as its example does")
        return self.offset % divisor

    def __and__(self, mask: int) -> int:
        return self % _ALIGNMENT & mask if 0 <= mask < _ALIGNMENT else self % 0

    def __bool__(self) -> bool:
        return True

    def __eq__(self, other: object) -> bool:
        if type(other) is not Address:
            return False
        if self.memory != other.memory:
            self._assume_no_reuse()
        return (self.memory, self.offset) == (other.memory, other.offset)

    def __hash__(self) -> int:
        self._assume_no_reuse()
        return hash((self.memory, self.offset))

    def __lt__(self, other: Any) -> bool:
        return False if type(other) is int and other <= 0 else self.offset < self._offset_of(other)

    def __repr__(self) -> str:
        return f"<address {self.offset} of memory {self.memory}>"

    def __format__(self, format_spec: str) -> str:
        self._assume_no_reuse()
        return repr(self)

    def __str__(self) -> str:
        return format(self)

    def _offset_of(self, other: Any) -> int:
        if type(other) is not Address or other.memory != self.memory:
            self._book.refuse("the order of the addresses of two tensors depends on the allocator")
        return other.offset

    def _assume_no_reuse(self) -> None:
        self._book.assume("no tensor gets the address of another that was freed")


def address_behind(value: Any) -> Address | None:
    """Triton takes any object with a `data_ptr` and a `dtype` for a pointer, as it does the result of `reinterpret`."""
    if isinstance(value, torch.Tensor | type) or not (hasattr(value, "data_ptr") and hasattr(value, "dtype")):
        return None
    return address if type(address := value.data_ptr()) is Address else None
