"""The errors that moe_layer raises. Each says what is wrong, where, and what would work."""


class MoEError(Exception):
    """The base of every error of ours."""


class ConfigError(MoEError, ValueError):
    """A config or setting holds a value that we cannot use."""


class InputError(MoEError, ValueError):
    """An argument has the wrong shape, dtype, device or value."""


class UnsupportedError(MoEError, NotImplementedError):
    """The request is well formed, but we do not implement it."""


class CheckpointError(MoEError):
    """A checkpoint or packed file is incomplete, damaged or of an unknown kind."""


class KernelError(MoEError, RuntimeError):
    """A kernel could not be compiled, loaded or launched."""


def require(library: str, owner: object, *names: str) -> None:
    """Raises if a release of a library lacks private names that we cannot do without."""
    if missing := [name for name in names if not hasattr(owner, name)]:
        raise UnsupportedError(f"this {library} has no {missing[0]}; upgrade moe_layer, or use an older {library}")
