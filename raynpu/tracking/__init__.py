"""The run's records: its folder, the console and MLflow. Only the driver writes them."""
