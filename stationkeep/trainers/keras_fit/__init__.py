"""`stationkeep.fit`, which guards a compiled Keras model's own `train_step`."""
