"""The steps over whole rows, most of them for backward passes. A `shape` is `(rows, columns)`."""
