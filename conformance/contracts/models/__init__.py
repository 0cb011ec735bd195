"""Contracts of the architectures: latent attention, rotary scaling, multi-token prediction and biases."""
