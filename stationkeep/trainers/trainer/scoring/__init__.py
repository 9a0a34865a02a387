"""The losses and metrics of a `Trainer`."""
