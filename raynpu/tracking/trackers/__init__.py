"""The trackers beside MLflow: TensorBoard, Weights & Biases, SwanLab and the user's own."""
