"""Small programs on jagged tensors, by family. case.py says what their operands are."""

from .case import program_of
from .elements import POINTWISE, SHAPES, SLICING
from .rows import FULL_PRECISION, NEED_ROWS
from .scoped import IN_SCOPE
from .sizes import RAGGED_SIZE, TWO_RAGGED
from .sums import ATTENTION, PRODUCTS, REDUCTIONS
from .writes import WRITES

__all__ = ["ANY_LENGTHS", "EVERY", "FULL_PRECISION", "IN_SCOPE", "WRITES", "program_of"]

# These hold for empty sequences too.
ANY_LENGTHS = (
    POINTWISE + SHAPES + SLICING + REDUCTIONS + PRODUCTS + ATTENTION + TWO_RAGGED + RAGGED_SIZE
)
EVERY = ANY_LENGTHS + NEED_ROWS + FULL_PRECISION
