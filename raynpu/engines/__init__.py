"""How gradients are reduced and applied."""
