"""The emulator's own checks. ``tests/test_emulator.py`` runs each module here in processes of its own."""
