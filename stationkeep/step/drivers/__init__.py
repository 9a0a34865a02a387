"""Runs the guarded loop where a strategy needs it: in a graph, on a TPU, on a mesh or on workers."""
