"""Wrappers under the compiler, `swap_tensors` and `torch.distributed`."""
