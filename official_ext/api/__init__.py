"""One module a verb, each with the typed function that `official_ext` exposes."""
