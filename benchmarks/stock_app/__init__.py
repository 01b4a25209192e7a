"""The baseline of speed.py: a Flower app in the style of Flower's tutorials, without fedflower.

It trains the model of the ``mnist`` preset by the same algorithm, with the same steps. Images
go one at a time through torchvision's transforms and a DataLoader, and FedAvg combines replies.
"""
