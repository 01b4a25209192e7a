"""Settings turned into data and components, and inference with a trained model."""
