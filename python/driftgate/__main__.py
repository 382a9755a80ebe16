"""`python -m driftgate` is the command itself."""

import os
import sys

from driftgate._command import find_binary

os.execv(find_binary(), ["driftgate", *sys.argv[1:]])
