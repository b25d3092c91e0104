"""The RBF SVM: its estimator, its solvers, and the fitted decision function."""
