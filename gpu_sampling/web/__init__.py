"""The labelling page: a local web server, its templates and its script. See docs/page.md."""
