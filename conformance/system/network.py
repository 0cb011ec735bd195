"""The interface that keeps gloo on this host."""

import socket


def loopback_interface() -> str:
    return next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
