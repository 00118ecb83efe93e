"""Opens a SOURCE, which is any trained model that a user can name, and starts or resumes a run from one."""
