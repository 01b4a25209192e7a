"""Flower's codes for an error reply, which it keeps in a private module."""

UNKNOWN_ERROR = 0  # no ClientApp raised it
CLIENT_APP_RAISED = 2
NODE_UNAVAILABLE = 5
