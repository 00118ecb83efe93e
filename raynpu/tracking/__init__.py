"""Shows a run's records on the console, and sends them to MLflow and other trackers. Only the driver does so."""
