"""The trainer: what happens to a Learner's fits and evaluations while a DistributedTrainer is among its callbacks."""
