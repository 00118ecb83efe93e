"""One-shot work, apart from supervising a run."""
