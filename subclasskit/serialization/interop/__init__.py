"""Wrappers in the files of `torch.export`."""
