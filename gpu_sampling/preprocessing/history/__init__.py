"""History features: statistics of the earlier events of each row's entities."""
