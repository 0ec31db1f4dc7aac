"""Schedules in absolute steps, which are independent of a run's length and of interruptions."""


def compute_linear_decay(step: int, initial: float, final: float, start: int, duration: float) -> float:
    """Return ``initial`` until step ``start``, then interpolate linearly to ``final`` over ``duration`` steps."""
    if step >= start + duration:
        return final
    return initial + (final - initial) * max(step - start, 0) / max(duration, 1)


def has_crossed_multiple(count: int, increment: int, period: int) -> bool:
    """Return whether adding the last ``increment`` made ``count`` reach or pass a multiple of ``period``."""
    return count % period < increment
