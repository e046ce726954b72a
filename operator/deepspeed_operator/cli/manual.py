"""The parts of docs/ that `make generate` writes."""

import sys
from pathlib import Path

from deepspeed_operator.api import reference
from deepspeed_operator.client import advice

PAGES = {
    "reference.md": reference.markdown,
    "deepspeedjob.schema.json": reference.json_schema,
    "troubleshooting.md": advice.markdown,
}

if __name__ == "__main__":
    for name, contents in PAGES.items():
        Path(sys.argv[1], name).write_text(contents(), encoding="utf-8")
