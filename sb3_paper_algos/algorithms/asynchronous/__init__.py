"""The asynchronous methods (Mnih et al. 2016)."""
