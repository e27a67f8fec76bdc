"""Prediction from token ids to token ids: our decoder and its peers, each in a file of its own."""
