import json
import sys
from pathlib import Path

from deepspeed_operator.dashboards import fleet, job, operator

for dashboard in (job.DASHBOARD, fleet.DASHBOARD, operator.DASHBOARD):
    text = json.dumps(dashboard, indent=1) + "\n"
    Path(sys.argv[1], f"{dashboard['uid']}.json").write_text(text)
