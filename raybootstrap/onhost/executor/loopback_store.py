"""Hosts torch's rendezvous store on loopback, as torchrun's agent would. Rank 0 would listen everywhere."""

import signal
import socket
import sys


def main() -> None:
    port = int(sys.argv[1])
    server = socket.create_server(("127.0.0.1", port), backlog=1024)
    try:
        from torch.distributed import TCPStore
    except ImportError:
        return
    _store = TCPStore("127.0.0.1", port, is_master=True, wait_for_workers=False, master_listen_fd=server.detach())
    signal.pause()
