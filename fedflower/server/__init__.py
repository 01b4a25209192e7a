"""The server's side: the round loop, its own training, and the strategy of the settings."""
