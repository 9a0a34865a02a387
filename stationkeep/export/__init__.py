"""Writes a run's weights as a Keras file, a SavedModel or a LiteRT file."""
