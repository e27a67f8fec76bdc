"""Starting cases, timing them and recording their rows. Nothing here knows what a case measures."""
