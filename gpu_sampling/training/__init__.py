"""Dataset statistics, and training a detector from labels."""
