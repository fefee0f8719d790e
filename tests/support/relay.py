"""A TCP relay on loopback that can be cut, stalled and mended, to take a server away."""

import contextlib
import socket
import threading

from tests.support.services import free_port


class Relay:
    """Passes connections to `address` (or `url`) on to the given port of 127.0.0.1."""

    def __init__(self, target_port):
        self._target = ("127.0.0.1", target_port)
        self.port = free_port()
        self.address = f"127.0.0.1:{self.port}"
        self.url = f"http://{self.address}"
        self._flowing = threading.Event()
        self._guard = threading.Lock()
        self._listener, self._connections = None, set()
        self._marker, self._marked = None, set()

    def __enter__(self):
        self.restore()
        return self

    def __exit__(self, *_):
        self.cut()

    def cut(self):
        """Ends every connection and refuses new ones, as a server that is down does."""
        with self._guard:
            listener, self._listener = self._listener, None
            ends = [listener, *self._connections] if listener else []
        for end in ends:
            _hang_up(end)
        self._flowing.set()
        if listener:
            self._accepting.join()

    def stall(self):
        """Keeps and accepts connections but passes nothing on, as a server that hangs does."""
        self._flowing.clear()

    def lose(self, marker, what):
        """Loses each "request" that starts with these bytes, or passes it on and loses its "answer"."""
        self.has_lost = threading.Event()
        self._marker = marker, what

    def restore(self):
        self._marker = None
        self._flowing.set()
        if not self._listener:
            self._listener = socket.create_server(("127.0.0.1", self.port))
            self._accepting = _in_thread(self._accept, self._listener)

    def _accept(self, listener):
        with listener, contextlib.suppress(OSError):
            while True:
                _in_thread(self._serve, listener, listener.accept()[0])

    def _serve(self, listener, client):
        with client, contextlib.suppress(OSError), socket.create_connection(self._target) as server:
            with self._guard:
                if listener is not self._listener:
                    return
                self._connections |= {client, server}
            answering = _in_thread(self._pass, server, client)
            self._pass(client, server)
            answering.join()
            with self._guard:
                self._connections -= {client, server}

    def _pass(self, source, sink):
        try:
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(1 << 16):
                self._flowing.wait()
                if not self._is_lost(data, source, sink):
                    sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)
        except OSError:
            _hang_up(source)
            _hang_up(sink)

    def _is_lost(self, data, source, sink):
        marker, what = self._marker or (None, None)
        if marker and data.startswith(marker):
            self._marked.add(source if what == "request" else sink)
        if source not in self._marked or data.startswith(b"HTTP/1.1 100 "):
            return False
        self.has_lost.set()
        return True


def _hang_up(end):
    with contextlib.suppress(OSError):
        end.shutdown(socket.SHUT_RDWR)


def _in_thread(function, *arguments):
    thread = threading.Thread(target=function, args=arguments, daemon=True)
    thread.start()
    return thread
