import socket

_reserved = []


def free_port():
    """A port that refuses connections until something listens on it.

    It stays bound, so no other test is given it, yet a server with SO_REUSEADDR can have it.
    """
    sock = socket.socket()
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    sock.bind(("127.0.0.1", 0))
    _reserved.append(sock)
    if len(_reserved) > 200:
        _reserved.pop(0).close()
    return sock.getsockname()[1]
