"""Mirrors a run folder to MLflow, and finds the models that were logged there."""
