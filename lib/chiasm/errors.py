"""The few kinds of failure. `chiasm.net.rpc` maps them to gRPC status, and the gateway to HTTP status."""


class ChiasmError(Exception):
    """Its message is meant for the user. Raised as it is, it stands for a fault of ours."""

    def __init__(self, message: str, *, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.param = param
        self.code = code


class InvalidRequestError(ChiasmError):
    """Sending the same request again cannot help."""


class NotFoundError(ChiasmError):
    """An unknown model, or media named by a digest whose bytes are not here."""


class MismatchError(ChiasmError):
    """Two parts that cannot work together: their fingerprints differ, or one is of a later release."""


class UnavailableError(ChiasmError):
    """No replica can take the request now."""


class DeadlineError(ChiasmError):
    """The time allowed for the request ran out."""


class StartupError(ChiasmError):
    """A service cannot start. The message says what to change."""


def is_out_of_memory(error: BaseException) -> bool:
    """The failure surfaces in whichever library allocates next, each in its own words."""
    signs = ("allocate memory", "out of memory", "bad_alloc", "failed to map segment")
    return isinstance(error, MemoryError) or any(sign in str(error) for sign in signs)
