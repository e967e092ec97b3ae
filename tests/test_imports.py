import sys

import pytest

from tests import commands

# In a process of its own, as pytest's has frozen its objects.
PROGRAM = """
import gc
from fsdpqlora.imports import importing_libraries

{before}
state = lambda: (gc.isenabled(), gc.get_freeze_count() > 1000)
before = state()
try:
    with importing_libraries():
        print(gc.isenabled())
        raise ImportError
except ImportError:
    print(state() == before)
"""


@pytest.mark.parametrize(("before", "collects"), [("", False), ("gc.disable()", False), ("gc.freeze()", True)])
def test_a_callers_garbage_collector_is_left_as_it_was(before, collects):
    result = commands.run([sys.executable, "-c", PROGRAM.format(before=before)])
    assert result.stdout.split() == [str(collects), "True"], result.stderr
