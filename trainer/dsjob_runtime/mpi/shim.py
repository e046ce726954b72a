"""The process that mpiexec starts in place of a rank.

It asks the agent to start the real rank with the environment and PMI connection that MPI provided.
If the rank fails, the shim exits with the rank's code.
"""

import json
import os
import socket
import sys

SOCKET_VARIABLE = "DSJOB_SHIM_SOCKET"


def main() -> int:
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as agent:
        agent.connect(os.environ[SOCKET_VARIABLE])
        pmi = [int(os.environ["PMI_FD"])] if "PMI_FD" in os.environ else []  # MPICH only

        socket.send_fds(agent, [json.dumps(dict(os.environ)).encode()], pmi)
        return int(agent.recv(16) or 1)


if __name__ == "__main__":
    sys.exit(main())
