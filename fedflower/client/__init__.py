"""The client's side: local training, and the run spec that a deployed client receives."""
