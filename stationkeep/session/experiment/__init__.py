"""Describes what a run computes, so that a directory only ever continues its own experiment."""
