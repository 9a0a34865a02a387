"""The live objects behind a checkpoint: their snapshot, and how they match saved ones."""
