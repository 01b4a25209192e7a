"""Everything that a run prints or writes, each as a callback of the round loop."""
