"""A job: its public API, state, store, dataset, model cache and format migrations."""
