"""The process that the user starts: it checks the input, supervises the ranks and keeps the records."""
