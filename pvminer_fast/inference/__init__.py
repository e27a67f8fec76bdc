"""Prediction: greedy decoding on this machine, or through an endpoint that the user names."""
