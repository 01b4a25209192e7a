"""Flower's messages between a parent and the nodes that dial it, over gRPC with mutual TLS.

``grid.listen`` is the parent's side and ``node.serve`` the node's. An edge is both.
"""
