"""Images with their labels: layouts, readers and augmentation."""
