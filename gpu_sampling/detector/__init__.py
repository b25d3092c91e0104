"""The trained detector: scoring, calibration, out-of-distribution and drift tests, and attributions."""
