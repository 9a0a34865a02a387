"""Holds the private names behind `SPMDStrategy`, which runs on a DTensor mesh."""
