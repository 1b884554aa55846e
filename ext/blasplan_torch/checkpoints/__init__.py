"""Checkpoints as people download them. `methods` lists the formats; `loading` fills a model."""
