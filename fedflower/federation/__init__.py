"""The strategy that the settings describe, and when the server trains beside it."""
