"""Ports for the jobs that tests start."""

import socket


def free_port():
    """A port to listen on, which the kernel gives to no other socket for the next minute.

    It is left in TIME_WAIT, where only a bind that names it succeeds. Otherwise a job of another test could get it
    before this one has started.
    """
    with socket.create_server(("127.0.0.1", 0)) as listener, socket.create_connection(listener.getsockname()):
        listener.accept()[0].close()
        return listener.getsockname()[1]
