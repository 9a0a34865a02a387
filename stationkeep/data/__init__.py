"""Batches for the replicas, and a position in them that is a few integers and seeds."""
