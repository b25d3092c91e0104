"""Gated self-training: learning from a few labelled rows and many unlabelled ones."""
