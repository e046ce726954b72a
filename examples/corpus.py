"""Print real English that every Python has: its language reference, as `help()` shows it."""

import sys
from pydoc_data.topics import topics

sys.stdout.buffer.write("\n".join(topics.values()).encode())
