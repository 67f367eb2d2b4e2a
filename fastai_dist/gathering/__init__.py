"""All-gathers that join the ranks' rows: of one tensor, and of whole batches of predictions and targets."""
