"""What the suite measures, and the models and data that it measures on."""
