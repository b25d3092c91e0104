"""Learners and their fitted models: ensemble, SVM, mixture, self-training, forest and linear."""
