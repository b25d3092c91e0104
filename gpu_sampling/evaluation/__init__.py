"""Evaluation of a detector: stratified audits, confidence intervals, thresholds and the stopping rule."""
