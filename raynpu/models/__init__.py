"""What a model is, apart from what a task does with it."""
