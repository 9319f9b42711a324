"""How the state of PyTorch's own objects is read and loaded."""
