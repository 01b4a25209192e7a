"""Sweeps: a grid of settings and seeds, each cell a run of its own."""
