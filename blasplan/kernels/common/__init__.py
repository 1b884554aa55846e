"""What all kernels are made of: headers, a step's interface, and the way to a launch."""
