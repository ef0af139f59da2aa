"""The errors ds_mps raises. Each message says what happened, why, and what to do."""


class DsMpsError(RuntimeError):
    """Base of our errors. The command line prints these without a traceback."""


class ConfigError(DsMpsError, ValueError):
    """A setting, flag, file or config key that cannot be used."""


class PatchError(DsMpsError):
    """A patch group that the job needs does not fit the installed library."""


class CollectiveError(DsMpsError):
    """A collective failed, or the ranks disagreed about it."""
