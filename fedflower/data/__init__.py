"""Data sets and their partitions. Nothing here imports Flower."""
