"""The stages of `pvminer-fast run`."""
