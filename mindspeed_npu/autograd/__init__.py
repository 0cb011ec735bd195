"""What the operators need to behave as torch's own do under autograd, saved-tensor hooks and `torch.compile`."""
