"""The program that mpiexec runs in place of ssh: `remote_shell.py SOCKET HOST COMMAND...`.

It passes the command to the launcher, which closes the socket when the command has exited on the
worker.
"""

import json
import os
import socket
import sys

if __name__ == "__main__":
    path, host, *command = sys.argv[1:]
    launcher = socket.socket(socket.AF_UNIX)
    launcher.connect(path)
    launcher.sendall(json.dumps([host, " ".join(command)]).encode() + b"\n")
    # One of these runs per worker, and cat waits in a fraction of Python's memory.
    os.dup2(launcher.fileno(), 0)
    os.execvp("cat", ["cat"])
