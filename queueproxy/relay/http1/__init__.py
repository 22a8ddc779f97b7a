"""HTTP/1.0 and HTTP/1.1, and the tunnels that begin as them."""
