"""Spares a step the work on frozen weights, and on the rows of a table that it does not use."""
