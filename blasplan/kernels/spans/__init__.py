"""Split-K for groups along the sum, whose lengths only the device knows."""
