"""The process that everything runs in: torch's private API, patches, settings, limits and the user's stack."""

from structeq.runtime import releases

releases.warn_if_untested()
with releases.importing_private_api():
    from structeq.runtime import backend_settings, compiler, private  # noqa: F401
