"""Which channels of a model go together, and which of them it can do without."""
