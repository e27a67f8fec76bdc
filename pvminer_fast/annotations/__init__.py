"""Codebooks, triples, readers, prompts, confusions, pairs and metrics. Nothing here imports torch."""
