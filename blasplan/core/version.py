"""The version, for the package's metadata and for what blasplan stores."""

VERSION = "0.2.0"
