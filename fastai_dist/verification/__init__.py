"""`verify_distributed`: a check of the declarations and of the probe's choices.

verify   compares a few batches that are divided as usual with the same ones run whole, and words the result
runs     makes one such run, and leaves no trace
"""
