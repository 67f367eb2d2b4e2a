"""Making each rank's loss, and its gradient, those of the global batch. `global_loss` chooses how."""
