"""Snapshots, and how they are written, verified, chosen and restored. Internal."""
