"""The terms in which a plan is written, and what a machine takes to run it."""
