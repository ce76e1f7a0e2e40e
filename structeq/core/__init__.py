"""What the stages share: the graph vocabulary, evaluation, running programs, and torch's private API."""

from structeq.core import releases

releases.warn_if_untested()
with releases.importing_private_api():
    from structeq.core import private  # noqa: F401
