"""The functions that a user guards: their arguments, their dry runs, and their guarded calls."""
