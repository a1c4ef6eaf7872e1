"""report.html: one file that needs no network, of a run, a comparison of runs, or a sweep."""
