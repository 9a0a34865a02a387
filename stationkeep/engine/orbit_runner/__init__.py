"""The guarded engine over a `StandardTrainer`'s own step."""
