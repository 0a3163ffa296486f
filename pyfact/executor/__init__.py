"""Runs a chain of back-end calls as one autograd node. A public op is a chain of one; a fused block is longer."""

from ..calls.slots import Value, with_operands
from .node import as_given, needs_plain_ops
from .program import Program, run

__all__ = ["Program", "Value", "as_given", "needs_plain_ops", "run", "with_operands"]
