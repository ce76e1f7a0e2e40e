"""The releases of torch that structeq is tested with, and what happens on any other."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from structeq.errors import TorchError

OLDEST, NEWEST = (2, 11), (2, 16)
_TESTED = "torch {}.{} to {}.{}".format(*OLDEST, *NEWEST)


def warn_if_untested() -> None:
    release = tuple(int(part) for part in str(torch.__version__).split(".")[:2])
    if not OLDEST <= release <= NEWEST:
        warnings.warn(
            f"structeq is tested with {_TESTED}, and this is {torch.__version__}: an op may mean something else here",
            stacklevel=2,
        )


@contextmanager
def importing_private_api() -> Iterator[None]:
    try:
        yield
    except (ImportError, AttributeError) as error:
        raise TorchError(
            f"torch {torch.__version__} lacks a private API that structeq needs: {error}", fix=f"install {_TESTED}"
        ) from error
