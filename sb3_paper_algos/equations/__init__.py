"""The papers' equations, as pure batched functions."""
