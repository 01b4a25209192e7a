"""IID and non-IID partitions of a data set over clients, and of clients over edges."""
