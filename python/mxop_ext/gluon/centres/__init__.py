"""A head's class centres, whole or split. `interface.py` says what both kinds do."""
