"""The class of jagged tensors, the ragged size, and conversions. Importing it loads the C++."""

from . import loading as loading
