"""What `torch.compile` traces in place of a call, and what Inductor then launches."""
