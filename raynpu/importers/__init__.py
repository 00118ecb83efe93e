"""Other trainers' configs as raynpu's. Every key is mapped, ignored with a reason, or refused."""
