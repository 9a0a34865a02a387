"""What `model.fit` does, on the guarded engine: its step, its data, its epochs and its callbacks."""
