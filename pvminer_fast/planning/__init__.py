"""Memory and time models, for the trainer and for sizing clusters."""
