"""What a step leaves untouched costs it nothing: most rows of a large table, and frozen weights."""
