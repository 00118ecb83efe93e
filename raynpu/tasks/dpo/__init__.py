"""Direct preference optimization: pairs of answers, their loss and their metrics."""
