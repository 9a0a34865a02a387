"""Replays a skipped step or a divergence, and names its cause."""
