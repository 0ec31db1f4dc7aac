"""The base classes of the algorithms and policies."""
