"""The typed config, and how it is merged from files and overrides."""
