"""Running across machines: what the cloud, an edge and a client each do, by either route."""
