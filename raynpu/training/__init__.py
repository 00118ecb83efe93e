"""The code that runs in each rank's process. Nothing here depends on Ray."""
