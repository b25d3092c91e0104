"""Readers that turn files and frames into Arrow columns of their original cells."""
