"""Column encoders, scaling and the feature store, which convert tables to features."""
