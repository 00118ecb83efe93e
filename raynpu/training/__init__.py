"""What runs in each rank's process. Nothing here knows of Ray."""
