"""A job's default learner: a semi-supervised ensemble of two SVMs, a forest and a linear model."""
