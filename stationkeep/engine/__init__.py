"""The inner loops, and the guarded step that they repeat. Internal."""
