"""Larger building blocks."""

from cntk.layers.models.attention import AttentionModel

__all__ = ["AttentionModel"]
