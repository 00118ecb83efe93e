"""Code that runs on every rank between the steps: the public base class, and those that raynpu ships."""
