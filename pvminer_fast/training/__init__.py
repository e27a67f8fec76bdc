"""Model assembly, the ZeRO-3 engine, the reference cache, the loop and checkpoints."""
