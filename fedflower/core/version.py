"""The version. A Flower app bundle is not installed, so its metadata cannot be asked."""

__version__ = "0.1.0"
