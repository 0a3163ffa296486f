"""Looks into an attention of transformers' kind, so that it can run inside its block's node.

Its modules give a guess at its insides, its code must be of a kind that a trial can vouch for, and a trial on a private
copy decides. A call that might differ from that trial in any way runs the model's own attention.
"""

from .opened import OpenedAttention

__all__ = ["OpenedAttention"]
