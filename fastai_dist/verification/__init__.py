"""`verify_distributed`: a check of the user's declarations and of the probe's choices.

    verify    compares a few batches that are divided as usual with the same ones run whole
    runs      makes one such run, and leaves no trace
    report    the table, and the message that names the first difference

May import `identity` and all below it.
"""
