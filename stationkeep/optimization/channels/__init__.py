"""Finds which channels of a model are tied together, and which channels can be removed."""
