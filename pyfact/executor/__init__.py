"""Runs a chain of back-end calls as one autograd node. A public op is a chain of one; a fused block is longer."""

from .program import Program, Value, needs_plain_ops, run

__all__ = ["Program", "Value", "needs_plain_ops", "run"]
