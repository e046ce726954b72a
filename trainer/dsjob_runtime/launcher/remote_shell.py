"""What mpiexec runs in place of ssh: `remote_shell.py SOCKET HOST COMMAND...`.

It hands the command to the launcher, which hangs up when the command has ended on the worker.
"""

import json
import os
import socket
import sys

if __name__ == "__main__":
    path, host, *words = sys.argv[1:]
    launcher = socket.socket(socket.AF_UNIX)
    launcher.connect(path)
    launcher.sendall(json.dumps([host, " ".join(words)]).encode() + b"\n")
    # There is one of us for each worker, and cat waits in a fraction of Python's memory.
    os.dup2(launcher.fileno(), 0)
    os.execvp("cat", ["cat"])
