"""A linear model of the sparse features of text columns and sparse matrices."""
