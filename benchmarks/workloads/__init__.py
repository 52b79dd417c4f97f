"""The workloads that have speed targets, against PyTorch, `torch.compile` and JAX."""
