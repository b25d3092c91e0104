"""Query strategies, which choose the rows to label next, and their budget allocation."""
