"""The internal package that writes a run's progress display, summaries and event log."""
