"""Everything that needs Ray. The uses of Ray's internals are all in `private`."""
