"""A branch on the length, for tests of batches that split."""

import pytest

# With a bound of 0, a branch on `length > bound` does not split the batch. With 3 it does.
whole_and_split = pytest.mark.parametrize("bound", [0, 3], ids=["whole", "split"])


def branch(x, bound):
    return x * 2 if x.size(1) > bound else x
