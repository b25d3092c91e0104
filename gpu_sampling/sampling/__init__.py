"""Grids that assign rows to cells, and two-stage sampling from them."""
