"""The working form of a product, and what every strategy uses to rewrite one."""
