"""Failure counts and their limit."""

from collections import Counter
from collections.abc import Hashable


class RetryPolicy[Key: Hashable]:
    """Counts the failures of each job or worker, and allows ``max_retries`` retries for each."""

    def __init__(self, max_retries: int) -> None:
        self.max_retries = max_retries
        self.failure_counts: Counter[Key] = Counter()

    def record_failure(self, key: Key) -> bool:
        """Count one failure of ``key``, and return whether it may be retried."""
        self.failure_counts[key] += 1
        return self.failure_counts[key] <= self.max_retries

    def reset(self, key: Key) -> None:
        """Clear the count of ``key``. Call it after each success to limit only consecutive failures."""
        self.failure_counts.pop(key, None)
