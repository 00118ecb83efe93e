"""The device mesh, and the transformations that make a model fast and spread it over that mesh."""
