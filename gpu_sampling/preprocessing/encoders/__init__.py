"""Encoders from table cells to features: one class for each column type."""
