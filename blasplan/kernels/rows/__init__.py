"""The steps over whole rows, for experts and backward passes. A `shape` is `(rows, columns)`."""
