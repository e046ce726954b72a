"""Print a small English corpus that ships with Python: the language reference from `help()`."""

import sys
from pydoc_data.topics import topics

sys.stdout.buffer.write("\n".join(topics.values()).encode())
