"""The data sets that have a name, such as MNIST and CIFAR-10."""
