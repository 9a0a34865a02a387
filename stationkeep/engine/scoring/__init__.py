"""Losses and metrics, as a `Trainer` is given them."""
