"""What a verdict takes on trust. Code tells assumptions apart by their topic, and never by their text."""

from __future__ import annotations

import enum
from typing import NamedTuple


class Topic(enum.Enum):
    REFERENCE = enum.auto()  # a registered reference or a conversion is right
    OPAQUE = enum.auto()  # an op with no rule behaves
    DOMAIN = enum.auto()  # the inputs lie in some range
    OVERFLOW = enum.auto()  # integers stay within their type
    CONSTANT = enum.auto()  # two numbers are the same
    CALLER = enum.auto()  # production needs more of its caller than the reference does
    SURROUNDINGS = enum.auto()  # an answer that capture gave to the code's question
    UNREAD = enum.auto()  # a kernel, an extension or a compiler's output never ran
    HARDWARE = enum.auto()  # a GPU or a backend behaves in a way that nobody promises
    WAIVER = enum.auto()  # the user accepted a difference


class Assumption(NamedTuple):
    topic: Topic
    text: str
