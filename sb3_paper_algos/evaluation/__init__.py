"""Evaluation protocols, published scores and statistics."""
