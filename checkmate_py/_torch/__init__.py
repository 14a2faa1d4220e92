"""What the rest needs to know of PyTorch: its devices, flags, ops, ranks and private APIs."""
