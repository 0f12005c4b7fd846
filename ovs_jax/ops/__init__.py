"""Array functions that are independent of models and files."""

TASKS = ("semantic", "panoptic", "instance")
