"""All that touches DeepSpeed's private names: one file for each class that is adapted."""
