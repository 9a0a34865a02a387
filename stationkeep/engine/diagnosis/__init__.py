"""Runs a failed step again under inspection, and finds the first thing that was wrong."""
