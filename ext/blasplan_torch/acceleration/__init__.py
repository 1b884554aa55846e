"""`accelerate` and `report`: a model that was written for torch, with its products taken over."""
