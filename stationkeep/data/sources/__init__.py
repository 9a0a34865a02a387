"""One source for each kind of data that a stream can read."""
