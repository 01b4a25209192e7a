"""Models, augmentation, training methods and evaluation. Nothing here imports Flower."""
