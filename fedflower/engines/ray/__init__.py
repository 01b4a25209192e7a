"""Flower's simulation engine on Ray: a private Ray on loopback, or the user's cluster."""
