"""Parts from the user's own files and packages. Nothing here imports Flower or torch."""
