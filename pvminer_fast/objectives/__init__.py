"""Pure functions from scores to a loss, and class weights."""
