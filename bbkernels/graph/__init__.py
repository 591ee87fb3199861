"""The `torch.compile` backend: it finds our runs in Dynamo's graph, and leaves the rest to Inductor."""
