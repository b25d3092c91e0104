"""Atomic writes, errors, random streams and archives."""
