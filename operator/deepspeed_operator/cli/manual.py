"""Write the generated pages of docs/, for `make generate`."""

import sys
from pathlib import Path

from deepspeed_operator.api import reference
from deepspeed_operator.client import advice

PAGES = {
    "reference/deepspeedjob.md": reference.markdown,
    "deepspeedjob.schema.json": reference.json_schema,
    "reference/troubleshooting.md": advice.markdown,
}

if __name__ == "__main__":
    for name, contents in PAGES.items():
        path = Path(sys.argv[1], name)
        path.parent.mkdir(exist_ok=True)
        path.write_text(contents(), encoding="utf-8")
