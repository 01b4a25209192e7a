"""Models, augmentation, the training loop and evaluation. Nothing here imports Flower."""
