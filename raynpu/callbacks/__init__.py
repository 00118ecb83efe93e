"""Callbacks run on every rank between steps. This package has their base class and the built-in ones."""
