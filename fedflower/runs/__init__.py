"""The run folder. Nothing in it is a pickle, and nothing here imports Flower."""
