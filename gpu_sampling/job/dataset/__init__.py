"""A job's pool: its parts, opening and concatenating them, adding one, and change detection."""
