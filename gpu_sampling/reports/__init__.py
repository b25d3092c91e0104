"""A job's report: the HTML page, the pool projection that it shows, and the files written with it."""
