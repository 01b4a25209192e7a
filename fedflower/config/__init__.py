"""The settings, the presets, and how flags and files resolve to settings."""
