"""User-facing exceptions. The CLI prints them without a traceback."""

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class InputError(ValueError):
    """An argument, config, env or file is invalid. The message names the cause and, if it has one, the file or key.

    It is the base class of the errors for invalid settings, unsupported spaces and untrusted code.
    """


class SettingError(InputError, TypeError):
    """A setting is unknown, has the wrong type, is out of range or has no effect.

    It is also a ``TypeError``, which Python raises for an unknown keyword argument.
    """


class SpaceError(InputError, AssertionError):
    """The algorithm does not support the env's observation space or action space.

    It is also an ``AssertionError``, which SB3 raises for an unsupported space.
    """


class TrustError(InputError):
    """Loading a file would execute code that the file specifies, and ``trust`` is not set.

    :param description: The code that would run. The message adds how to allow it.
    """

    def __init__(self, description: str) -> None:
        super().__init__(f"{description}. If you trust its author, pass --trust (trust=True in Python)")

    def __reduce__(self) -> tuple[type[InputError], tuple[str]]:
        return InputError, (str(self),)


class DivergenceError(FloatingPointError):
    """A loss, observation or reward became NaN or infinite during ``learn``. The message names the step."""


class WorkerError(RuntimeError):
    """A worker process died or raised an exception. For an exception, the message includes its traceback."""


class Interrupted(SystemExit):
    """A signal stopped ``learn`` after a checkpoint was written.

    If it is not caught, the process exits with the status ``code``, which is 128 plus the signal number.
    """


def format_unknown_name(kind: str, name: object, known: Iterable[str]) -> str:
    """Return the error message for a ``name`` that is not in ``known``, with the closest match or the choices."""
    choices_by_casefold = {choice.casefold(): choice for choice in known}
    matches = difflib.get_close_matches(str(name).casefold(), choices_by_casefold, n=1, cutoff=0.5)
    if matches:
        return f"unknown {kind} {name!r}; did you mean {choices_by_casefold[matches[0]]!r}?"
    return f"unknown {kind} {name!r}; choose from: {', '.join(sorted(choices_by_casefold.values())[:40]) or 'none'}"


@contextmanager
def prefix_errors(location: object) -> Iterator[None]:
    """Prefix ``location`` (a path or a key) to the message of any ``InputError`` raised in the block."""
    try:
        yield
    except InputError as error:
        error.args = (f"{location}: {error}",)
        raise
