"""Readers, writers and the overwrite policy."""
