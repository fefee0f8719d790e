"""The calls that give a socket an address, or send to one.

The command's own `bind` and `connect` never run. The watcher chooses where each really leads: to a
server of the command's, to the resolver, to the relay that the parent forwards, or nowhere.
"""

import contextlib
import errno
import os
import socket
import struct
import threading
from collections.abc import Callable, Iterator
from ipaddress import ip_address

from . import kernel
from .files import Files, adopt_umask
from .names import RESOLVER_ADDRESS, Resolver
from .paths import Paths, is_within
from .processes import Processes, process_of
from .protocol import Endpoint, LaunchPlan, encode_message, send_message
from .sockets import INTERNET, Socket, Sockets, decode_address, encode_address, family_of
from .syscalls import PausedSyscall

NETWORK_CALLS = (
    *("socket", "bind", "listen", "connect", "getsockname", "getpeername"),
    *("sendto", "sendmsg", "sendmmsg", "recvfrom", "recvmsg"),
)

# The C library tries these whenever it looks up a user or a host.
_LOOKUP_SERVICES = ("/run/nscd", "/var/run/nscd", "/run/systemd/userdb", "/var/lib/sss/pipes")
# Resolvers connect a UDP socket to such a port, and send nothing, to rank addresses.
_ROUTE_PROBE_PORTS = (0, 65535)
_LOCALHOST = ("localhost", "127.0.0.1", "::1")
_ANY_HOST = {"0.0.0.0": "127.0.0.1", "::": "::1"}  # As a destination, the kernel reads them so.

_MAX_ADDRESS_BYTES = 128
_MAX_DATAGRAM_BYTES = 65536
_MAX_BATCH = 1024
# A message's header begins with its address and its buffers. These are offsets in it.
_MESSAGE = "PIPN"
_ADDRESS_SIZE_AT, _CONTROL_SIZE_AT, _BYTES_SENT_AT, _NEXT_MESSAGE_AT = 8, 40, 56, 64


class Network:
    """Connects the command to what it may reach, and reports its attempts on anything else."""

    def __init__(
        self,
        plan: LaunchPlan,
        channel: socket.socket,
        processes: Processes,
        paths: Paths,
        files: Files,
    ) -> None:
        self._plan, self._channel = plan, channel
        self._processes, self._paths, self._files = processes, paths, files
        self._sockets = Sockets(processes)
        self._resolver = Resolver()
        self._relay = self._sockets.serve(socket.SOCK_STREAM)
        self._relay.listen(socket.SOMAXCONN)
        self._queries = self._sockets.serve(socket.SOCK_DGRAM)
        self._discard = self._sockets.serve(socket.SOCK_DGRAM)
        # The position in `allow` of each connection that is on its way, by where it comes from.
        self._relayed: dict[tuple[str, int], int | None] = {}
        self._abstract_files: dict[bytes, str] = {}

    def readers(self) -> dict[int, Callable[[], None]]:
        """Return the watcher's own sockets, each with what to do when it is readable."""
        return {
            self._relay.fileno(): self._hand_over_connections,
            self._queries.fileno(): self._answer_queries,
            self._discard.fileno(): self._report_datagrams,
        }

    def handle(self, call: PausedSyscall) -> None:
        if call.name == "socket":
            self._sockets.create(call)
        elif call.name.startswith("send"):
            self._send(call)
        elif call.name == "connect":
            self._connect(call, _address(call, call.arguments[1], call.integer(2)))
        elif call.name == "bind":
            self._bind(call, _address(call, call.arguments[1], call.integer(2)))
        elif (known := self._sockets.find(call)) is None:
            call.proceed()
        elif call.name == "listen":
            self._listen(call, known)
        elif call.name.startswith("recv"):
            self._receive(call, known)
        elif address := known.name if call.name == "getsockname" else known.peer:
            _write_address(call, call.arguments[1], call.arguments[2], address)
            call.succeed()
        else:
            call.proceed()

    def _bind(self, call: PausedSyscall, address: bytes) -> None:
        known = self._sockets.find(call)
        if known is None or known.copy is None or known.name or known.real_port:
            raise kernel.refusal(errno.EINVAL)
        if known.family in INTERNET:
            self._bind_port(known, decode_address(address))
        elif known.family == socket.AF_UNIX and address[2:]:
            path = self._socket_file(call, address, follow=False)
            if error := self._files.check(path, "always"):
                raise error
            if not address[2] and not self._has_name(address):
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(path)
            adopt_umask(call)
            os.chdir(os.path.dirname(path))  # An address has no room for a long path.
            known.copy.bind(os.path.basename(path))
            known.name = address.rstrip(b"\0") + b"\0" if address[2] else address
        else:
            kernel.call("bind", known.copy.fileno(), address, len(address), purpose="bind")
        call.succeed()

    def _bind_port(self, known: Socket, wanted: Endpoint) -> None:
        """Give a socket its real port, and note the address that the command believes it has."""
        is_shared = known.held().getsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT)

        def is_taken(port: int) -> bool:
            address = Endpoint(_ANY_HOST.get(wanted.host, wanted.host), port)
            if known.kind == socket.SOCK_STREAM and self._allowed(address) is not None:
                return True
            rivals = self._servers(address, known.kind)
            return not is_shared and any(rival.family == known.family for rival in rivals)

        if wanted.port and is_taken(wanted.port):
            raise kernel.refusal(errno.EADDRINUSE)
        self._sockets.give_port(known)
        port = wanted.port or known.real_port
        while not wanted.port and is_taken(port):
            port -= 1
        known.name = encode_address(known.family, Endpoint(wanted.host, port))
        known.is_server = known.kind == socket.SOCK_DGRAM

    def _listen(self, call: PausedSyscall, known: Socket) -> None:
        if known.copy is None:
            # It has its address, so the kernel will not choose one.
            return call.proceed()
        if known.family in INTERNET:
            if not known.name:
                self._bind_port(known, Endpoint("127.0.0.1", 0))
            known.check_ttl(True)
        known.copy.listen(call.integer(1))
        known.is_server = True
        if known.family not in INTERNET:
            known.release()
        return call.succeed()

    def _connect(self, call: PausedSyscall, address: bytes) -> None:
        known = self._sockets.find(call)
        if family_of(address) == socket.AF_UNIX:
            file = self._pin_socket_file(call, address)
            if known is None:
                os.close(file)
                raise kernel.refusal(errno.EISCONN)
            return _connect_socket(call, known, _address_of_file(file), file)
        if known is None:
            raise kernel.refusal(errno.EISCONN)
        if family_of(address) not in INTERNET or known.family not in INTERNET:
            # Resolvers undo a connection this way, only to make another.
            if family_of(address) == socket.AF_UNSPEC or known.family == socket.AF_NETLINK:
                return call.succeed()
            raise kernel.refusal(errno.EAFNOSUPPORT)

        requested = _destination(address)
        server = None
        if known.kind == socket.SOCK_DGRAM:
            port = self._datagram_port(known, requested, is_connecting=True)
        elif server := self._stream_server(call, requested):
            port = server.real_port
        else:
            port = self._relay.getsockname()[1]
        if known.copy is None:
            raise kernel.refusal(errno.EISCONN)
        self._sockets.give_port(known)
        known.peer = address
        real = encode_address(known.family, Endpoint(self._sockets.host, port))
        if server:
            return _connect_socket(call, known, real, server=server)
        if known.kind == socket.SOCK_STREAM:
            self._relayed[self._sockets.host, known.real_port] = self._allowed(requested)
        # The relay's queue always has room, so this does not wait.
        _connect_now(known, real)
        return call.succeed()

    def _stream_server(self, call: PausedSyscall, requested: Endpoint) -> Socket | None:
        """Return the command's own server for a connection, or None for the relay, or refuse it."""
        position = self._allowed(requested)
        if position is not None:
            if (
                self._plan.subprocesses_connect
                or process_of(call.thread) == self._processes.command
            ):
                return None
        elif server := next(self._servers(requested, socket.SOCK_STREAM), None):
            return server
        if position is not None or not self._is_expected(requested):
            self._report(self._named(requested))
        raise kernel.refusal(errno.ECONNREFUSED)

    def _datagram_port(self, known: Socket, requested: Endpoint, *, is_connecting: bool) -> int:
        """Return the real port for datagrams. Those that may not be sent go to one that drops."""
        if requested == RESOLVER_ADDRESS:
            known.asks_resolver = True
            return int(self._queries.getsockname()[1])
        if server := next(self._servers(requested, socket.SOCK_DGRAM), None):
            return server.real_port
        is_probe = is_connecting and (
            requested.port in _ROUTE_PROBE_PORTS or self._is_expected(requested)
        )
        if not is_probe:
            self._report(self._named(requested))
        return int(self._discard.getsockname()[1])

    def _named(self, address: Endpoint) -> Endpoint:
        return Endpoint(self._resolver.name_of(address.host), address.port)

    def _allowed(self, address: Endpoint) -> int | None:
        """Return the position in `allow` of the endpoint at this address, if there is one."""
        spellings = [self._named(address)]
        if address.host in _LOCALHOST:
            spellings.append(Endpoint("localhost", address.port))
        allow = self._plan.allow
        return next((allow.index(each) for each in spellings if each in allow), None)

    def _is_expected(self, address: Endpoint) -> bool:
        """Return whether a client tries this address on its way to one that it may reach."""
        # It tries each of localhost's addresses until one answers.
        hosts = _LOCALHOST if address.host in _LOCALHOST else [address.host]
        return address == RESOLVER_ADDRESS or any(
            self._allowed(near := Endpoint(host, address.port)) is not None
            or any(self._servers(near, socket.SOCK_STREAM))
            for host in hosts
            if host != "localhost"
        )

    def _servers(self, address: Endpoint, kind: int) -> Iterator[Socket]:
        """Yield the command's own sockets that await traffic to this address."""
        for known in self._sockets:
            if known.kind != kind or not known.real_port:
                continue
            if address == (self._sockets.host, known.real_port):
                matches = known.is_server or kind == socket.SOCK_DGRAM
            elif known.is_server and (bound := decode_address(known.name)).port == address.port:
                is_local = ip_address(address.host).is_loopback and self._named(address) == address
                matches = bound.host == address.host or (bound.host in _ANY_HOST and is_local)
            else:
                matches = False
            if matches and self._sockets.is_open(known):
                yield known

    def _has_name(self, address: bytes) -> bool:
        return any(each.name == address and self._sockets.is_open(each) for each in self._sockets)

    def _socket_file(self, call: PausedSyscall, address: bytes, *, follow: bool) -> str:
        """Return the real path for a Unix address. An abstract one gets a private file."""
        if name := _path_in(address):
            return self._paths.resolve(call, self._paths.absolute(call, name), follow=follow)
        file = f"{self._paths.make_private_folder()}/.socket-{len(self._abstract_files)}"
        return self._paths.resolve(call, self._abstract_files.setdefault(address, file))

    def _pin_socket_file(self, call: PausedSyscall, address: bytes) -> int:
        """Return a descriptor for the socket file at a Unix address, unless that is outside."""
        name = _path_in(address)
        if not name and not self._has_name(address):
            self._report(os.fsdecode(address[2:].replace(b"\0", b"@")))
            raise kernel.refusal(errno.ECONNREFUSED)
        real = self._socket_file(call, address, follow=True)
        if not self._paths.is_writable(real):
            if not is_within(written := self._paths.absolute(call, name), *_LOOKUP_SERVICES):
                self._report(os.path.normpath(written))
            raise kernel.refusal(errno.EACCES)
        return os.open(real, os.O_PATH)

    def _send(self, call: PausedSyscall) -> None:
        """Send a message that has an address. Of a batch, only the first is sent."""
        if call.name == "sendto":
            addresses = [_address(call, call.arguments[4], call.integer(5))]
        else:
            count = (
                min(call.arguments[2] & 0xFFFFFFFF, _MAX_BATCH) if call.name == "sendmmsg" else 1
            )
            headers = (call.arguments[1] + _NEXT_MESSAGE_AT * at for at in range(count))
            addresses = [_address(call, *call.unpack("PI", header)) for header in headers]
        known = self._sockets.find(call) if any(addresses) else None
        if not any(addresses) or (known and known.family == socket.AF_NETLINK):
            return call.proceed()

        address = addresses[0]
        with contextlib.ExitStack() as cleanup:
            if family_of(address) == socket.AF_UNIX:
                cleanup.callback(os.close, file := self._pin_socket_file(call, address))
                real = _address_of_file(file)
            elif family_of(address) in INTERNET and known and known.family in INTERNET:
                requested = _destination(address)
                if known.kind == socket.SOCK_STREAM:
                    self._stream_server(call, requested)
                    raise kernel.refusal(errno.EOPNOTSUPP)  # This is TCP Fast Open.
                port = self._datagram_port(known, requested, is_connecting=False)
                self._sockets.give_port(known)
                real = encode_address(known.family, Endpoint(self._sockets.host, port))
            elif address:
                raise kernel.refusal(errno.EAFNOSUPPORT)
            else:
                real = b""
            if known is None:
                raise kernel.refusal(errno.EISCONN)
            data = b"".join(call.read(pointer, size) for pointer, size in _buffers(call))
            flags = socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL
            arguments = known.held().fileno(), data, len(data), flags, real or None, len(real)
            sent = kernel.call("sendto", *arguments, purpose="send")
        if call.name != "sendmmsg":
            return call.succeed(sent)
        call.write(call.arguments[1] + _BYTES_SENT_AT, struct.pack("I", sent))
        return call.succeed(1)

    def _receive(self, call: PausedSyscall, known: Socket) -> None:
        """Pass on the resolver's reply. Clients check that it comes from port 53."""
        if not known.asks_resolver:
            return call.proceed()
        self._answer_queries()
        peek = call.integer(3 if call.name == "recvfrom" else 2) & socket.MSG_PEEK
        buffers = _buffers(call)
        try:
            data = known.held().recv(sum(size for _, size in buffers), peek | socket.MSG_DONTWAIT)
        except BlockingIOError:
            return call.proceed()
        at = 0
        for pointer, size in buffers:
            call.write(pointer, data[at : at + size])
            at += size
        if call.name == "recvfrom":
            pointer, size_pointer = call.arguments[4:]
        else:
            header = call.arguments[1]
            pointer, size_pointer = call.unpack("P", header)[0], header + _ADDRESS_SIZE_AT
            call.write(header + _CONTROL_SIZE_AT, bytes(12))  # No control data, and no flags.
        if pointer:
            sender = encode_address(known.family, RESOLVER_ADDRESS)
            _write_address(call, pointer, size_pointer, sender)
        return call.succeed(len(data))

    def _hand_over_connections(self) -> None:
        with contextlib.suppress(BlockingIOError, ConnectionError):
            while True:
                connection, sender = self._relay.accept()
                with connection:
                    if (position := self._relayed.pop(sender, None)) is not None:
                        message = encode_message("connection", str(position))
                        socket.send_fds(self._channel, [message], [connection.fileno()])

    def _answer_queries(self) -> None:
        with contextlib.suppress(BlockingIOError):
            while True:
                query, sender = self._queries.recvfrom(4096)
                self._queries.sendto(self._resolver.answer(query), sender)

    def _report_datagrams(self) -> None:
        """Report a socket whose connection looked like a probe, and which then sent something."""
        with contextlib.suppress(BlockingIOError):
            _, (_, port) = self._discard.recvfrom(1)
            for known in self._sockets:
                if known.kind == socket.SOCK_DGRAM and known.real_port == port and known.peer:
                    self._report(self._named(_destination(known.peer)))

    def _report(self, destination: Endpoint | str) -> None:
        send_message(self._channel, "blocked_connection", str(destination))


def _connect_socket(
    call: PausedSyscall,
    known: Socket,
    address: bytes,
    file: int | None = None,
    server: Socket | None = None,
) -> None:
    """Connect a socket and answer the call. This takes over `file`, which the address names."""

    def connect() -> None:
        try:
            # A connection inherits its listener's check, and would then ignore the kernel's resets.
            if server:
                server.check_ttl(False)
            try:
                _connect_now(known, address)
            finally:
                if server:
                    server.check_ttl(True)
            call.succeed()
        except OSError as error:
            call.fail(error)
        finally:
            if file is not None:
                os.close(file)

    # A server with a full backlog must not stall the watcher.
    if known.copy and known.kind != socket.SOCK_DGRAM and os.get_blocking(known.copy.fileno()):
        threading.Thread(target=connect, daemon=True).start()
    else:
        connect()


def _connect_now(known: Socket, address: bytes) -> None:
    try:
        kernel.call("connect", known.held().fileno(), address, len(address), purpose="connect")
    except OSError as error:
        # After any other error, the command may try again.
        if error.errno == errno.EINPROGRESS:
            known.release()
        raise
    if known.kind != socket.SOCK_DGRAM:
        known.release()


def _address(call: PausedSyscall, pointer: int, size: int) -> bytes:
    """Return the socket address at `pointer`, or nothing for a null pointer."""
    return call.read(pointer, min(size, _MAX_ADDRESS_BYTES)) if pointer and size > 0 else b""


def _write_address(call: PausedSyscall, pointer: int, size_pointer: int, address: bytes) -> None:
    call.write(pointer, address[: call.unpack("I", size_pointer)[0]])
    call.write(size_pointer, struct.pack("I", len(address)))


def _destination(address: bytes) -> Endpoint:
    host, port = decode_address(address)
    return Endpoint(_ANY_HOST.get(host, host), port)


def _path_in(address: bytes) -> str:
    """Return the path in a Unix address, or "" for an abstract one."""
    return os.fsdecode(address[2:].partition(b"\0")[0])


def _address_of_file(descriptor: int) -> bytes:
    return struct.pack("H", socket.AF_UNIX) + b"/proc/self/fd/%d" % descriptor


def _buffers(call: PausedSyscall) -> list[tuple[int, int]]:
    """Return where each buffer of a call's first message is, and its size."""
    fields = call.arguments[1:3]
    if call.name.endswith("msg"):
        _, _, pointer, count = call.unpack(_MESSAGE, call.arguments[1])
        fields = call.unpack("PN" * min(count, _MAX_BATCH), pointer)
    sizes = (min(size, _MAX_DATAGRAM_BYTES) for size in fields[1::2])
    return list(zip(fields[::2], sizes, strict=True))
