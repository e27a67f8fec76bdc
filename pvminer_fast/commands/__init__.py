"""The subcommands of `pvminer-fast`. Each imports what is slow to import only when it runs."""
