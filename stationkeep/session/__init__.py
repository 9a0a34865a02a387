"""The outer loop: the order at a boundary, the state of a run, and signals. Internal."""
