"""The version. A Flower app bundle is not installed, so its metadata cannot be asked."""

__version__ = "0.1.0"
# Of the rules by which a user's files are read and split. Earlier ones: data/files/released/.
READER = 3
