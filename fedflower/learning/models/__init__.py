"""The models that have a name. Each is built from an image shape and a number of classes."""

from torch import nn

from fedflower import parts
from fedflower.learning.models.small import cnn, lenet

MODELS: parts.Catalogue[nn.Module] = {"cnn": cnn, "lenet": lenet}
