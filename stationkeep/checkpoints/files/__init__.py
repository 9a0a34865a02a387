"""The files of a checkpoint directory, and the ledger that says which of them count."""
