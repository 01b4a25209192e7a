"""Checks of a Gaussian mixture's sums, which a tier applies before it adds them up.

Trimming sums value by value would delete any class that few clients hold. These checks judge each
sender's sums as a whole: against the model that it was sent, and against its peers. Like a rule,
a check is a function of arrays, and knows no message or tier.
"""

from .class_sums import ClassModel, checked_class_sums
from .common import Array, Checked, Sums, symmetric, upper_half
from .products import checked_products

__all__ = [
    "Array",
    "Checked",
    "ClassModel",
    "Sums",
    "checked_class_sums",
    "checked_products",
    "symmetric",
    "upper_half",
]
