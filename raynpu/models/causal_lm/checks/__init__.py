"""Refuses a model that would train to a wrong result without an error."""
