"""Data sets and who holds which part of them. Nothing here imports Flower."""
