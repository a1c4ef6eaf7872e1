"""Which examples belong together, and which split each group goes to."""
