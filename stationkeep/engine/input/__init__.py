"""Batches for the replicas, and the position in them."""
