"""The `--command` that stands for a Python function: it joins its stdin and stdout to a socket."""

import os
import socket
import sys
import threading

SOCKET_VARIABLE = "DRIFTGATE_FUNCTION_SOCKET"
BLOCK = 1 << 16


def pass_requests(connection: socket.socket) -> None:
    while block := os.read(0, BLOCK):
        connection.sendall(block)
    connection.shutdown(socket.SHUT_WR)


def main() -> None:
    if SOCKET_VARIABLE not in os.environ:
        sys.exit("This command stands for a Python function. Run the Python code that passed it.")
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(os.environ[SOCKET_VARIABLE])
        threading.Thread(target=pass_requests, args=[connection], daemon=True).start()
        while block := connection.recv(BLOCK):
            sys.stdout.buffer.write(block)
            sys.stdout.buffer.flush()


if __name__ == "__main__":
    main()
