"""Metrics that a neural network gives. Only a run that asks for one imports it."""
