"""What we know about a model: its files, family, sizes, chat template and adapter, and running it on a tree."""
