"""Simulated attacks, dropouts and stragglers."""
