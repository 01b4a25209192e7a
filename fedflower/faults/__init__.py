"""Simulated Byzantine attacks, dropouts and stragglers."""
