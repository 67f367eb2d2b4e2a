"""All-gathers that join the ranks' rows, with gradients.

tensors    of tensors whose shapes differ between the ranks; the public `gather_tensors`
boundary   `gather` and `split`, which convert nested values between slices and the global batch

May import `coordination` and all below it.
"""
