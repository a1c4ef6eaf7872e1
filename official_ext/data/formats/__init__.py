"""One reader a format. Each turns a location into a `Source`, without decoding an image."""
