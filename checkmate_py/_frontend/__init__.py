"""What users call with a model, and what stands in for its `forward`."""
