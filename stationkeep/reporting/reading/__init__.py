"""Reads a run's directory for `inspect`, `explain` and the HTML report."""
