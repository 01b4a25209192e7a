"""The data, which is the UCI Wine set (Forina et al.) that scikit-learn bundles, and the model."""

from typing import Any

import numpy as np
from flwr.app import ArrayRecord
from sklearn.datasets import load_wine
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import train_test_split
from sklearn.preprocessing import scale

CLASSES, FEATURES = 3, 13


def load_partition(number: int, partitions: int) -> Any:
    """Return one client's training and test rows, and then their labels."""
    rows, labels = load_wine(return_X_y=True)
    rows, labels = scale(rows)[number::partitions], labels[number::partitions]
    return train_test_split(rows, labels, test_size=0.25, stratify=labels, random_state=0)


def model_from(arrays: ArrayRecord, epochs: int = 1) -> Any:
    """Return a logistic regression that goes on from these weights."""
    model = LogisticRegression(max_iter=epochs, warm_start=True)
    model.classes_ = np.arange(CLASSES)
    model.coef_, model.intercept_ = arrays.to_numpy_ndarrays()
    return model
