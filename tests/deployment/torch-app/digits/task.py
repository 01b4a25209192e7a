import torch
from sklearn.datasets import load_digits
from torch import nn

torch.set_num_threads(1)


def net():
    layers = nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(144, 10)
    return nn.Sequential(*layers)


def load_data(number=0, partitions=1):
    images, labels = (
        torch.tensor(each[number::partitions]) for each in load_digits(return_X_y=True)
    )
    return images.float().view(-1, 1, 8, 8) / 16, labels


def accuracy_of(arrays, images, labels):
    model = net().eval()
    model.load_state_dict(arrays.to_torch_state_dict())
    return (model(images).argmax(1) == labels).float().mean().item()
