"""The engines, which run the forward and backward passes, reduce the gradients and update the weights."""
