"""The loops. Their public names are exported by `stationkeep` itself."""
