"""Turns code, values, arrays, files and graphs into settings that can be compared."""
