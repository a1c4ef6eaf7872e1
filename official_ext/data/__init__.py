"""From files to batches: formats, checked examples, the cache, then a stateless order."""
