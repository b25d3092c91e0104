"""Adapters for scikit-learn-style classifiers: scoring, conversion to arrays, and safe serialization."""
