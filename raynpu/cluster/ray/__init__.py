"""All that needs Ray. What Ray does not offer in public is in `private`."""
