"""A block's sublayers as calls of one `Program`. A part that the kernels do not know is called as a
module, between two nodes. Random draws come in the order of the block's own forward, so a seed drops the same entries.
"""

from .block import BlockRun, Branch, is_plain

__all__ = ["BlockRun", "Branch", "is_plain"]
