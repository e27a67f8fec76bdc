"""Codebooks, annotated messages, prompts, pairs and metrics. Nothing here imports torch."""
