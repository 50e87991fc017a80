"""The one kind of connection between hosts: frames over TLS, where each end has proved that it has the key."""

from __future__ import annotations

import contextlib
import functools
import io
import os
import socket
import ssl
import threading
import time
from pathlib import Path
from typing import Any, Callable, Iterator, NamedTuple

from raybootstrap.core.debug import ignoring, note
from raybootstrap.core.names import KEY_FILE
from raybootstrap.onhost.rpc.frames import ENDED, MOST_FRAME_BYTES, BadFrame, pack_json, read_json

VERSION = 2
# A block of a file transfer takes one read.
BUFFER_BYTES = 1 << 18
RECORD_BYTES = 1 << 14
HANDSHAKE_SECONDS, KEEPALIVE_SECONDS = 15, 5
LONGEST_MILLISECONDS = (1 << 31) - 1
# Of the callers from one address that have yet to prove themselves, only so many are waited for.
MOST_UNPROVEN = 256


class WrongPeer(ConnectionError):
    """The other end is another program, speaks another version, or lacks the key."""


class WrongKey(WrongPeer):
    """The other end speaks TLS, but has another key."""


class Key(NamedTuple):
    # A private key with its certificates, as `transport.keys` makes them.
    pem: str
    # What the listener is for. A caller that reaches another listener with the same key is turned away.
    purpose: str

    @classmethod
    def of_cluster(cls, node_dir: str, purpose: str) -> Key:
        return cls(Path(node_dir, KEY_FILE).read_text(), purpose)

    @property
    def protocol(self) -> str:
        return f"raybootstrap/{VERSION}/{self.purpose}"

    def __repr__(self) -> str:
        return f"Key(for {self.purpose})"


class _Tls(io.RawIOBase):
    """One thread may read while another writes, which an `ssl.SSLSocket` does not allow."""

    def __init__(self, stream: socket.socket, key: Key, is_server: bool) -> None:
        self._socket, self._protocol = stream, key.protocol
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._tls: Any = _context(key, is_server).wrap_bio(self._incoming, self._outgoing, is_server)
        self._using, self._sending, self._receiving = threading.Lock(), threading.Lock(), threading.Lock()

    def shake_hands(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while not self._advance_handshake():
            self._socket.settimeout(max(0.001, deadline - time.monotonic()))
            if not self._receive():
                raise BadFrame(ENDED)
        if self._tls.selected_alpn_protocol() != self._protocol:
            raise WrongPeer("another service, or another release of raybootstrap, answers on that port")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        view, filled = memoryview(buffer), 0
        while True:
            with self._using, contextlib.suppress(ssl.SSLWantReadError):
                while filled < len(view) and (size := self._tls.read(RECORD_BYTES, view[filled:])):
                    filled += size
            if filled or not self._receive():
                return filled

    def send(self, data: bytes) -> None:
        view = memoryview(data)
        with self._sending:
            for start in range(0, len(view), BUFFER_BYTES):
                with self._using:
                    self._tls.write(view[start : start + BUFFER_BYTES])
                    records = self._outgoing.read()
                self._socket.sendall(records)

    def hang_up(self) -> None:
        _shut_down(self._socket)
        # Other threads leave first, or they might use the number of a socket that has been opened since.
        with self._sending, self._receiving:
            self._socket.close()

    def _advance_handshake(self) -> bool:
        try:
            self._tls.do_handshake()
            is_done = True
        except ssl.SSLWantReadError:
            is_done = False
        except ssl.SSLCertVerificationError:
            raise WrongKey("the other end does not have this cluster's key") from None
        except ssl.SSLError:
            raise WrongPeer("something else answers on that port") from None
        if self._outgoing.pending:
            self._socket.sendall(self._outgoing.read())
        return is_done

    def _receive(self) -> bool:
        with self._receiving:
            data = self._socket.recv(BUFFER_BYTES)
        with self._using:
            return bool(self._incoming.write(data))


class Connection:
    """Every method raises OSError if the connection fails. `recv`, `sendall` and `settimeout` are as a socket's."""

    def __init__(self, stream: socket.socket, key: Key, is_server: bool, seconds: float) -> None:
        """Returns once the other end has proved itself. `seconds` is the limit for that."""
        stream.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._socket, self._tls = stream, _Tls(stream, key, is_server)
        self._tls.shake_hands(seconds)
        self._reader = io.BufferedReader(self._tls, RECORD_BYTES)

    def __enter__(self) -> Connection:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def settimeout(self, seconds: float | None) -> None:
        self._socket.settimeout(seconds)

    def fail_after_silence(self, seconds: float) -> None:
        """Has the kernel end the connection once the other host has not answered for so long, even while it is idle."""
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, KEEPALIVE_SECONDS)
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, KEEPALIVE_SECONDS)
        self._socket.setsockopt(
            socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, min(int(1000 * seconds), LONGEST_MILLISECONDS)
        )

    def read(self, size: int) -> bytes:
        """Returns fewer bytes only at the stream's end."""
        return self._reader.read(size)

    def recv(self, size: int) -> bytes:
        return self._reader.read1(size)

    def has_more(self) -> bool:
        return bool(self.next_byte())

    def next_byte(self) -> bytes:
        """Waits for it, and leaves it unread. Empty if the other end hangs up or falls silent first."""
        with contextlib.suppress(ConnectionResetError, socket.timeout):
            return self._reader.peek(1)[:1]
        return b""

    def sendall(self, data: bytes) -> None:
        self._tls.send(data)

    def send_json(self, value: object) -> None:
        self.sendall(pack_json(value))

    def receive_json(self, most_bytes: int = MOST_FRAME_BYTES) -> Any:
        return read_json(self.read, most_bytes)

    def fileno(self) -> int:
        return self._socket.fileno()

    def detach(self) -> socket.socket:
        """Gives up the TLS session, and returns the socket, still connected. Neither end may be sending."""
        return socket.socket(fileno=self._socket.detach())

    def close(self) -> None:
        self._tls.hang_up()


def dial(address: tuple[str, int], key: Key, seconds: float) -> Connection:
    """Connects, and has the other end prove its key first. `seconds` stays the limit of each later read and write."""
    stream = socket.create_connection(address, seconds)
    try:
        connection = Connection(stream, key, False, seconds)
    except OSError:
        stream.close()
        raise
    connection.settimeout(seconds)
    return connection


def serve(
    listener: socket.socket,
    key: Key,
    talk: Callable[[Connection], object],
    *,
    handshake_seconds: float = HANDSHAKE_SECONDS,
    admits: Callable[[str], bool] = lambda address: True,
) -> None:
    """Runs `talk` on a thread for each caller that has the key. Returns if the listener times out or is closed."""
    unproven = _Unproven()

    def answer(stream: socket.socket, caller: tuple[str, int]) -> None:
        with stream, ignoring(Exception, because="a peer calls again or reports it, and a stranger is owed nothing"):
            with unproven.counting(stream, caller[0]):
                if not admits(caller[0]):
                    return
                connection = Connection(stream, key, True, handshake_seconds)
            with connection:
                connection.settimeout(None)
                talk(connection)

    while listener.fileno() >= 0:
        try:
            threading.Thread(target=answer, args=listener.accept(), daemon=True).start()
        except socket.timeout:
            return
        except (OSError, RuntimeError) as problem:
            # Out of files or threads. Callers that stall are dropped soon, which frees some.
            note(f"a connection could not be accepted: {problem}")
            time.sleep(0.2)


class _Unproven:
    """Keeps a stranger from using up this process's files and threads, by dropping its oldest connection."""

    def __init__(self) -> None:
        self._streams: dict[str, list[socket.socket]] = {}
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def counting(self, stream: socket.socket, address: str) -> Iterator[None]:
        with self._lock:
            streams = self._streams.setdefault(address, [])
            streams.append(stream)
            if len(streams) > MOST_UNPROVEN:
                _shut_down(streams[-MOST_UNPROVEN - 1])
        try:
            yield
        finally:
            with self._lock:
                streams.remove(stream)
                if not streams:
                    del self._streams[address]


def _shut_down(stream: socket.socket) -> None:
    """Unlike closing it, this wakes a thread that is reading."""
    with contextlib.suppress(OSError):
        stream.shutdown(socket.SHUT_RDWR)


@functools.lru_cache(16)
def _context(key: Key, is_server: bool) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if is_server else ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    # Whoever has the key is a member, at whatever address.
    context.check_hostname, context.verify_mode = False, ssl.CERT_REQUIRED
    if is_server and ssl.HAS_TLSv1_3:
        # A caller that only writes would leave them unread, and its close would then reset the connection.
        context.num_tickets = 0
    context.set_alpn_protocols([key.protocol])
    context.load_verify_locations(cadata=key.pem)
    with _as_a_path(key.pem) as certificates, _as_a_path(key.pem) as private_key:
        context.load_cert_chain(certificates, private_key)
    return context


@contextlib.contextmanager
def _as_a_path(text: str) -> Iterator[str]:
    """`ssl` reads keys only from paths. A pipe keeps them off the disk, which may also be full."""
    reading, writing = os.pipe()
    with open(reading, "rb"):
        with open(writing, "w") as pipe:
            pipe.write(text)
        yield f"/dev/fd/{reading}"
