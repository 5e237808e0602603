"""torch's other ways to call attention: `flex_attention` and `varlen_attn`."""

from .._patches.table import provided
from . import flex, varlen

provided.update(
    create_block_mask=flex.create_block_mask,
    flex_attention=flex.flex_attention,
    varlen_attn=varlen.attend,
    varlen_attn_out=varlen.attend_into,
)
