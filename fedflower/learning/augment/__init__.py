"""Random views of whole batches, computed on the batch's device."""
