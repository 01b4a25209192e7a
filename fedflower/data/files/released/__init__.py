"""How released versions read the user's files, kept so that their runs find the same data."""
