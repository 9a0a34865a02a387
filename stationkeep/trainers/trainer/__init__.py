"""`Trainer`, which makes the step from a model, a loss and an optimizer."""
