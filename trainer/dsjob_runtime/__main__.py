"""`python -I path/to/dsjob_runtime {launcher,agent,install}`: the runtime's entry point.

It is run by path and in isolated mode, so that the image's PYTHONPATH can't break the runtime and
the runtime's import path can't leak into a rank.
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

    subcommand, *arguments = sys.argv[1:]
    if subcommand == "launcher":
        from dsjob_runtime.launcher import main as launcher

        return launcher.main()
    if subcommand == "agent":
        from dsjob_runtime.agent import main as agent

        return agent.main(arguments)
    from dsjob_runtime import install

    return install.main(arguments)


if __name__ == "__main__":
    sys.exit(main())
