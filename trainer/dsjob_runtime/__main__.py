"""`python -I path/to/dsjob_runtime VERB`: the launcher, an agent, or the copy into a pod's volume.

Run by path and isolated, so that an image's PYTHONPATH can't break us and ours can't reach a rank.
"""

import os
import sys


def main() -> int:
    if sys.version_info < (3, 10):  # noqa: UP036
        found = sys.version.split()[0]
        print("dsjob needs Python 3.10 or later as python3, and this image has " + found)
        return 78  # exits.UNUSABLE_IMAGE: that module is not safe to import here
    home = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
    sys.path[0:1] = [os.path.join(home, "private")]
    sys.path.insert(0 if os.path.isdir(sys.path[0]) else len(sys.path), home)

    verb, *arguments = sys.argv[1:]
    if verb == "launcher":
        from dsjob_runtime.launcher.main import main as run
    elif verb == "agent":
        from dsjob_runtime.agent.main import main as run
    else:
        from dsjob_runtime.install import main as run
    return run(arguments)


if __name__ == "__main__":
    sys.exit(main())
