"""Adapters that let other Flower strategies aggregate for a tier."""
