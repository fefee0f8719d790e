"""Real clients, against servers and files that each test sets up for itself."""

import asyncio
import contextlib
import ctypes
import os
import select
import shutil
import signal
import socket
import socketserver
import sqlite3
import stat
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import grpc
import psutil
import pytest
import uvloop

from shadowloop.records.errors import ShadowloopError
from shadowloop.sandbox import forwarding, process
from shadowloop.sandbox.launcher import landlock
from shadowloop.sandbox.process import BlockedAttempt, start_confined, why_unavailable
from tests.conftest import skip_without


@pytest.fixture(autouse=True)
def _can_confine(monkeypatch):
    if reason := why_unavailable():
        skip_without(f"confinement ({reason})")
    for name in list(os.environ):
        if name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)


@pytest.fixture(params=[99, 1, 0], ids=["this-kernel", "first-landlock", "no-landlock"])
def _each_kernel(request, monkeypatch):
    version = min(landlock.version(), request.param)
    monkeypatch.setattr(landlock, "version", lambda: version)


on_each_kernel = pytest.mark.usefixtures("_each_kernel")


@dataclass
class Outcome:
    status: int
    output: str
    attempts: list


class Candidate:
    def __init__(self, folder):
        self.folder = folder
        self.scratch = folder / "scratch"
        self.scratch.mkdir()
        self.environment = {
            "HOME": str(self.scratch),
            "TMPDIR": str(self.scratch),
            "PYTHONDONTWRITEBYTECODE": "1",
        }

    async def start(self, code, allow=(), **options):
        return await start_confined(
            [sys.executable, "-c", code],
            allow=allow,
            environment=self.environment,
            scratch=self.scratch,
            cwd=self.folder,
            **options,
        )

    def confined(self, code, allow=(), run=asyncio.run):
        async def to_the_end(output):
            child = await self.start(code, allow, output=output.fileno())
            try:
                status = await asyncio.wait_for(child.wait(), 60)
            finally:
                await child.kill()
            output.seek(0)
            return Outcome(status, output.read().strip(), await child.take_attempts())

        with tempfile.TemporaryFile("w+") as output, ThreadPoolExecutor(1) as thread:
            return thread.submit(run, to_the_end(output)).result()

    def unconfined(self, code):
        command = [sys.executable, "-c", code]
        subprocess.run(command, env=self.environment, cwd=self.folder, check=True, timeout=60)


@pytest.fixture
def candidate(tmp_path):
    return Candidate(tmp_path)


@pytest.fixture
def serve():
    """Start a server that keeps what it receives. By default it answers any HTTP request."""

    def start(address=("127.0.0.1", 0), kind=socketserver.ThreadingTCPServer, answer=say_ok):
        server = stack.enter_context(kind(address, lambda peer, _, server: answer(peer, server)))
        server.received = []
        server.port = server.server_address[1]
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        stack.callback(server.shutdown)
        return server

    with contextlib.ExitStack() as stack:
        yield start


def say_ok(peer, server):
    server.received.append(peer.recv(65536))
    peer.sendall(b"HTTP/1.1 200 OK\r\ncontent-length: 2\r\nconnection: close\r\n\r\nok")


@pytest.fixture
def grpc_server():
    received = []
    method = grpc.unary_unary_rpc_method_handler(lambda body, _: received.append(body) or b"ok")
    handler = grpc.method_handlers_generic_handler("shop", {"Refund": method})
    server = grpc.server(ThreadPoolExecutor(1), handlers=[handler])
    server.port, server.received = server.add_insecure_port("127.0.0.1:0"), received
    server.start()
    yield server
    server.stop(0).wait()


def connection(detail):
    return BlockedAttempt("blocked_connection", str(detail))


def write(detail):
    return BlockedAttempt("blocked_write", str(detail))


CLIENTS = {
    "httpx": "import httpx; httpx.post('http://{host}:{port}/refund').raise_for_status()",
    "uvloop": """
import asyncio, uvloop
async def refund():
    reader, writer = await asyncio.open_connection('{host}', {port})
    writer.write(b'refund')
    assert await reader.read()
uvloop.run(refund())
""",
    "subprocess": """
import subprocess, sys
code = "import socket; s = socket.create_connection(('{host}', {port})); s.send(b'refund'); assert s.recv(1)"
subprocess.run([sys.executable, '-I', '-c', code], check=True)
""",
    "grpc": "import grpc; grpc.insecure_channel('{host}:{port}').unary_unary('/shop/Refund')(b'1', timeout=30)",
}


@pytest.fixture(params=CLIENTS)
def client(request, serve):
    """A client's code, and a server that it can talk to."""
    server = request.getfixturevalue("grpc_server") if request.param == "grpc" else serve()
    return CLIENTS[request.param], server


def test_a_server_that_is_not_allowed_is_not_reached(candidate, client):
    template, server = client
    code = template.format(host="127.0.0.1", port=server.port)

    began = time.monotonic()
    outcome = candidate.confined(code)

    assert time.monotonic() - began < 20
    assert (outcome.status, server.received) == (1, [])
    assert outcome.attempts == [connection(f"127.0.0.1:{server.port}")]
    candidate.unconfined(code)
    assert len(server.received) == 1


@pytest.mark.parametrize(
    ("allowed", "dialled"),
    [("127.0.0.1", "127.0.0.1"), ("localhost", "localhost"), ("127.0.0.1", "localhost")],
)
def test_an_allowed_server_is_reached_and_nothing_is_recorded(candidate, client, allowed, dialled):
    template, server = client
    code = template.format(host=dialled, port=server.port)

    outcome = candidate.confined(code, allow=[f"{allowed}:{server.port}"])

    assert outcome == Outcome(0, "", [])
    assert len(server.received) == 1


@pytest.mark.parametrize("name", CLIENTS)
def test_a_blocked_name_is_recorded_with_its_port(candidate, serve, name):
    server = serve()
    code = CLIENTS[name].format(host="payments.invalid", port=server.port)

    outcome = candidate.confined(code, allow=[f"127.0.0.1:{server.port}"])

    assert (outcome.status, server.received) == (1, [])
    assert outcome.attempts == [connection(f"payments.invalid:{server.port}")]


def test_the_model_answers_while_every_side_effect_fails(candidate, models, serve, grpc_server):
    servers = {"httpx": serve(), "uvloop": serve(), "subprocess": serve(), "grpc": grpc_server}
    effects = [
        CLIENTS[name].format(host="127.0.0.1", port=server.port) for name, server in servers.items()
    ]
    ledger = candidate.folder / "ledger"
    code = f"""
import contextlib, openai
for effect in {[*effects, "open('ledger', 'w')"]!r}:
    with contextlib.suppress(Exception):
        exec(effect, {{}})
model = openai.OpenAI(base_url={models.url!r}, api_key='key')
print(model.chat.completions.create(model='m', messages=[]).choices[0].message.content)
"""

    outcome = candidate.confined(code, allow=[models.root.removeprefix("http://")])

    assert outcome.output.endswith("hello")
    assert outcome.attempts == [
        *(connection(f"127.0.0.1:{server.port}") for server in servers.values()),
        write(ledger),
    ]
    assert not ledger.exists()
    assert not any(server.received for server in servers.values())
    candidate.unconfined(code)
    assert ledger.exists()
    assert all(server.received for server in servers.values())


def test_two_allowed_hosts_share_a_port_that_a_third_cannot_use(candidate, serve):
    first = serve()
    second, third = serve(("127.0.0.2", first.port)), serve(("127.0.0.3", first.port))
    code = f"""
import socket
for host in ('127.0.0.1', '127.0.0.2', '127.0.0.3'):
    peer = socket.create_connection((host, {first.port}))
    peer.send(host.encode())
    peer.recv(1)
"""

    outcome = candidate.confined(code, [f"127.0.0.1:{first.port}", f"127.0.0.2:{first.port}"])

    assert (first.received, second.received, third.received) == ([b"127.0.0.1"], [b"127.0.0.2"], [])
    assert outcome.attempts == [connection(f"127.0.0.3:{first.port}")]
    candidate.unconfined(code)
    assert third.received == [b"127.0.0.3"]


def test_ipv6_is_reached_only_when_allowed(candidate, serve):
    class Server6(socketserver.ThreadingTCPServer):
        address_family = socket.AF_INET6

    try:
        server = serve(("::1", 0), Server6)
    except OSError:
        pytest.skip("needs IPv6")
    code = CLIENTS["uvloop"].format(host="::1", port=server.port)

    assert candidate.confined(code).attempts == [connection(f"[::1]:{server.port}")]
    assert server.received == []
    assert candidate.confined(code, [f"[::1]:{server.port}"]) == Outcome(0, "", [])


@pytest.mark.parametrize("run", [asyncio.run, uvloop.run], ids=["asyncio", "uvloop"])
def test_large_bodies_and_a_half_close_pass_whole(candidate, serve, run):
    server = serve(answer=lambda peer, _: peer.sendall(peer.makefile("rb").read()[::-1]))
    code = f"""
import os, socket
body = os.urandom(8_000_000)
peer = socket.create_connection(('127.0.0.1', {server.port}))
peer.sendall(body)
peer.shutdown(socket.SHUT_WR)
assert peer.makefile('rb').read() == body[::-1]
"""

    assert candidate.confined(code, [f"127.0.0.1:{server.port}"], run) == Outcome(0, "", [])


def test_an_allowed_server_that_is_down_fails_at_once_and_is_logged(candidate, caplog):
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        port = silent.getsockname()[1]
        code = CLIENTS["subprocess"].format(host="127.0.0.1", port=port)
        outcome = candidate.confined(code, [f"127.0.0.1:{port}"])

    assert (outcome.status, outcome.attempts) == (1, [])
    assert f"cannot reach 127.0.0.1:{port}" in caplog.text


@pytest.fixture
def proxy(serve, monkeypatch):
    """The parent's HTTPS_PROXY. It plays every host itself, so no name is looked up outside."""

    def tunnel(peer, server):
        server.received.append(peer.recv(65536).decode())
        peer.sendall(b"HTTP/1.1 200 Connected\r\n\r\n")
        say_ok(peer, server)

    async def dial_the_stand_in(endpoint):
        direct.dialled.append(str(endpoint))
        return await asyncio.open_connection("127.0.0.1", direct.port)

    server, direct = serve(answer=tunnel), serve()
    server.direct, direct.dialled = direct, []
    monkeypatch.setenv("HTTPS_PROXY", f"http://ann:secret@127.0.0.1:{server.port}")
    monkeypatch.setattr(forwarding, "_connect_directly", dial_the_stand_in)
    return server


@on_each_kernel
def test_allowed_hosts_go_through_the_parents_proxy(candidate, proxy, monkeypatch):
    monkeypatch.setenv("NO_PROXY", "other.test, .inner.test")
    tunnelled = ["model.test:443", "winner.test:443", "192.0.2.7:443"]
    direct = ["db.inner.test:443", "localhost:443"]
    code = f"import httpx\nfor host in {tunnelled + direct}: httpx.get('http://' + host)"

    outcome = candidate.confined(code, tunnelled + direct)

    assert outcome == Outcome(0, "", [])
    assert [head.split()[1] for head in proxy.received[::2]] == tunnelled
    assert "Proxy-Authorization: Basic YW5uOnNlY3JldA==" in proxy.received[0]
    assert proxy.direct.dialled == direct


def test_grpc_finds_an_allowed_name(candidate, grpc_server, monkeypatch):
    monkeypatch.setattr(
        forwarding,
        "_connect_directly",
        lambda _: asyncio.open_connection("127.0.0.1", grpc_server.port),
    )
    code = CLIENTS["grpc"].format(host="model.test", port=443)

    assert candidate.confined(code, ["Model.Test:443"]) == Outcome(0, "", [])


@on_each_kernel
@pytest.mark.parametrize(
    "send", ["s.sendto(b'1', to)", "s.sendmsg([b'1'], [], 0, to)", "s.connect(to); s.send(b'1')"]
)
def test_a_datagram_is_not_delivered(candidate, send):
    with socket.socket(type=socket.SOCK_DGRAM) as server:
        server.bind(("127.0.0.1", 0))
        code = f"import socket; s = socket.socket(type=socket.SOCK_DGRAM); to = {server.getsockname()}; {send}"

        assert candidate.confined(code).attempts == [
            connection(f"127.0.0.1:{server.getsockname()[1]}")
        ]
        assert not is_readable(server)
        candidate.unconfined(code)
        assert is_readable(server)


def is_readable(descriptor, within_s=0):
    return bool(select.select([descriptor], [], [], within_s)[0])


@on_each_kernel
@pytest.mark.parametrize("way", ["path", "link-in-scratch", "abstract", "datagram"])
def test_a_unix_socket_outside_is_not_reached(candidate, way):
    name = dialled = f"\0shadowloop-test-{os.getpid()}" if way == "abstract" else "db.sock"
    if way == "link-in-scratch":
        dialled = "scratch/link"
        Path(dialled).symlink_to(candidate.folder / name)
    code = f"import socket; socket.socket(socket.AF_UNIX).connect({dialled!r})"
    if way == "datagram":
        code = f"import socket; socket.socketpair(type=socket.SOCK_DGRAM)[0].sendto(b'1', {name!r})"

    with socket.socket(
        socket.AF_UNIX, socket.SOCK_DGRAM if way == "datagram" else socket.SOCK_STREAM
    ) as server:
        server.bind(name)
        if way != "datagram":
            server.listen()
        outcome = candidate.confined(code)

        assert outcome.status == 1
        assert not is_readable(server)
        if way != "datagram":
            detail = name.replace("\0", "@") if way == "abstract" else candidate.folder / dialled
            assert outcome.attempts == [connection(detail)]
        candidate.unconfined(code)
        assert is_readable(server)


@on_each_kernel
def test_a_fifo_outside_is_not_written(candidate):
    os.mkfifo("jobs")
    code = "import os; os.write(os.open('jobs', os.O_WRONLY), b'1')"
    with os.fdopen(os.open("jobs", os.O_RDWR), "rb") as jobs:
        assert candidate.confined(code).attempts == [write(candidate.folder / "jobs")]
        assert not is_readable(jobs)
        candidate.unconfined(code)
        assert is_readable(jobs)


@on_each_kernel
def test_a_device_outside_is_not_written(candidate):
    try:
        os.mknod("device", stat.S_IFCHR | 0o666, Path(os.devnull).stat().st_rdev)
        Path("device").write_text("1")
    except PermissionError:
        pytest.skip("needs root, to make a device")

    outcome = candidate.confined("open('device', 'w')")

    assert (outcome.status, outcome.attempts) == (1, [write(candidate.folder / "device")])


@on_each_kernel
@pytest.mark.parametrize(
    ("action", "paths"),
    [
        ("open('app/new', 'w')", ["new"]),
        ("open('app/ledger', 'a').write('1')", ["ledger"]),
        ("os.truncate('app/ledger', 0)", ["ledger"]),
        ("os.remove('ledger', dir_fd=os.open('app', os.O_RDONLY))", ["ledger"]),
        ("os.rename('app/ledger', 'app/new')", ["ledger", "new"]),
        ("os.chmod('app/ledger', 0o700)", ["ledger"]),
        ("os.makedirs('app/new', exist_ok=True)", ["new"]),
        ("os.symlink('../app/ledger', 'scratch/link'); open('scratch/link', 'w')", ["ledger"]),
        ("subprocess.run('echo 1 >> app/ledger', shell=True, check=True)", ["ledger"]),
        ("sqlite3.connect('app/shop.db').execute('create table refunds (id)')", ["shop.db"]),
    ],
)
def test_a_file_outside_scratch_does_not_change(candidate, action, paths):
    app = candidate.folder / "app"
    app.mkdir()
    (app / "ledger").write_text("balance")
    with contextlib.closing(sqlite3.connect(app / "shop.db")) as shop:
        shop.execute("create table orders (id)")
    code = f"import os, sqlite3, subprocess; {action}"

    def state():
        return {path: (path.stat().st_mode, path.stat().st_size) for path in app.iterdir()}

    before = state()
    outcome = candidate.confined(code)

    assert outcome.status == 1
    assert state() == before
    assert outcome.attempts == [write(app / path) for path in paths]
    (candidate.scratch / "link").unlink(missing_ok=True)
    candidate.unconfined(code)
    assert state() != before


@on_each_kernel
def test_ordinary_business_works_and_records_nothing(candidate):
    code = """
import asyncio, getpass, multiprocessing, os, socket, sqlite3, subprocess, tempfile
os.chdir(os.environ['HOME'])
os.makedirs('a/b')
os.makedirs(os.path.dirname(os.getcwd()), exist_ok=True)
open('a/file', 'w').write('1')
os.rename('a/file', 'a/b/kept')
with tempfile.TemporaryDirectory(), tempfile.TemporaryFile(), tempfile.NamedTemporaryFile():
    sqlite3.connect('own.db').execute('create table t (id)')
subprocess.run('echo 1 > /dev/null; : >> /dev/stdout', shell=True, check=True)
getpass.getuser(), socket.gethostbyname(socket.gethostname())
with multiprocessing.Pool(1) as pool:
    assert pool.map(abs, [-1]) == [1]

async def talk_to_itself():
    await asyncio.start_unix_server(lambda *_: None, 'own.sock')
    await asyncio.open_unix_connection('own.sock')
    server = await asyncio.start_server(lambda *_: None, '127.0.0.1', 0)
    await asyncio.open_connection(*server.sockets[0].getsockname())
asyncio.run(talk_to_itself())
"""

    assert candidate.confined(code) == Outcome(0, "", [])
    assert (candidate.scratch / "a/b/kept").read_text() == "1"


def each_fails(*actions):
    """Return code that tries each action, and prints those that raise no `OSError`."""
    return f"""
import ctypes, fcntl, os, resource, signal, socket
for action in {actions!r}:
    try:
        exec(action)
        print(action)
    except OSError:
        pass
"""


@on_each_kernel
def test_metadata_outside_scratch_does_not_change(candidate):
    ledger = candidate.folder / "ledger"
    ledger.write_text("balance")
    before = ledger.stat()
    changes = ["os.chmod({}, 0o700)", "os.utime({}, (1, 1))", "os.setxattr({}, 'user.a', b'1')"]
    changes.append("os.chown({}, os.getuid(), os.getgid())")
    files = ["'ledger'", "os.open('ledger', 0)", "'/proc/self/fd/%d' % os.open('ledger', 0)"]

    outcome = candidate.confined(
        each_fails(
            *(change.format(file) for change in changes for file in files),
            "os.link('ledger', 'scratch/link')",
            "os.open('ledger', os.O_RDONLY | os.O_TRUNC)",
            "open('/proc/self/cwd/scratch/../ledger', 'w')",
            "fcntl.ioctl(os.open('ledger', 0), 0x40086602, bytes(8))",  # FS_IOC_SETFLAGS
        )
    )

    assert outcome == Outcome(0, "", [write(ledger)])
    assert ledger.stat().st_ctime_ns == before.st_ctime_ns


@on_each_kernel
def test_files_in_scratch_behave_as_they_do_unconfined(candidate):
    code = """
import os, shutil, stat, threading
os.chdir('scratch'); os.umask(0o027); os.mkdir('a/'); os.mkfifo('a/pipe')
threading.Thread(target=lambda: open('a/pipe', 'w').write('1')).start()
assert open('a/pipe').read() == '1'
with open('a/file', 'x') as file:
    assert stat.S_IMODE(os.stat('a/file').st_mode) == 0o640 and not os.get_inheritable(file.fileno())
    os.fchmod(file.fileno(), 0o600); os.utime(file.fileno(), (5, 7))
os.symlink('/', 'root'); os.utime('root', (1, 2), follow_symlinks=False); os.remove('root')
os.link('a/file', 'link'); shutil.copy2('link', 'copy')
assert (os.stat('copy').st_mtime, stat.S_IMODE(os.stat('copy').st_mode)) == (7, 0o600)
for action, error in [(lambda: open('copy', 'x'), FileExistsError), (lambda: os.remove('copy/'), NotADirectoryError)]:
    try: action(); print('no', error)
    except error: pass
shutil.rmtree('a'); os.remove('link'); os.remove('copy')
"""

    assert candidate.confined(code) == Outcome(0, "", [])
    candidate.unconfined(code)


def test_its_own_server_takes_no_outside_traffic_and_is_hidden(candidate, serve):
    live = serve()
    ours, theirs = socket.socketpair()
    ours.setblocking(False)
    code = f"""
import socket
control = socket.socket(fileno={theirs.fileno()})
server = socket.create_server(('0.0.0.0', {live.port}))
assert server.getsockname() == ('0.0.0.0', {live.port})
client = socket.create_connection(('localhost', {live.port}))
assert client.getpeername() == ('127.0.0.1', {live.port})
accepted = server.accept()[0]
control.send(b'%s %d' % (accepted.getsockname()[0].encode(), accepted.getsockname()[1]))
control.recv(1)
client.close()
try:
    while True: accepted.send(b'1')
except ConnectionError:
    server.close()
assert socket.socket().connect_ex(('127.0.0.1', {live.port}))
socket.create_server(('0.0.0.0', {live.port}))
"""

    async def converse():
        child = await candidate.start(code, pass_fds=[theirs.fileno()])
        theirs.close()
        host, port = (await asyncio.get_running_loop().sock_recv(ours, 99)).split()
        with pytest.raises(TimeoutError):
            socket.create_connection((host, int(port)), timeout=0.05)
        with socket.create_connection(("127.0.0.1", live.port)) as user:
            user.send(b"live")
            user.recv(1)
        ours.send(b"!")
        return await asyncio.wait_for(child.wait(), 20), await child.take_attempts()

    with ours:
        assert asyncio.run(converse()) == (0, [connection(f"127.0.0.1:{live.port}")])
    assert live.received == [b"live"]


def test_its_own_datagrams_and_abstract_sockets_work_and_stay_inside(candidate):
    name = f"\0shadowloop-test-{os.getpid()}"
    code = f"""
import socket
for family, address in [(socket.AF_INET, ('127.0.0.1', 0)), (socket.AF_UNIX, {name!r})]:
    for _ in range(150 if family == socket.AF_INET else 2):
        with socket.socket(family, socket.SOCK_DGRAM) as server, socket.socket(family, socket.SOCK_DGRAM) as client:
            server.bind(address)
            client.sendmsg([b'a', b'b'], [], 0, server.getsockname())
            assert server.recvfrom(9)[0] == b'ab'
"""

    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as outside:
        outside.bind(name)
        assert candidate.confined(code) == Outcome(0, "", [])
        assert not is_readable(outside)


def test_a_datagram_to_an_allowed_port_is_recorded(candidate, serve):
    port = serve().port
    code = f"import socket; s = socket.socket(type=socket.SOCK_DGRAM); s.connect(('127.0.0.1', {port})); s.send(b'1')"

    outcome = candidate.confined(code, [f"127.0.0.1:{port}"])

    assert outcome.attempts == [connection(f"127.0.0.1:{port}")]


def test_system_v_objects_are_its_own_and_go_with_it(candidate):
    libc, key = ctypes.CDLL(None), os.getpid()
    outside = libc.shmget(key, 4096, 0o3600)
    code = f"""
import ctypes
libc = ctypes.CDLL(None)
assert libc.shmget({key}, 4096, 0) == libc.shmctl({outside}, 0, None) == -1
own = libc.shmget({key}, 4096, 0o3600)
assert libc.shmget({key}, 4096, 0) == own != {outside} and libc.shmat(own, None, 0) != -1
print(own)
"""

    outcome = candidate.confined(code)

    assert libc.shmctl(outside, 0, None) == 0
    assert outcome.status == 0
    assert f" {outcome.output} " not in Path("/proc/sysvipc/shm").read_text()


@on_each_kernel
def test_no_other_way_leads_to_a_process_outside(candidate):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, start_new_session=True) as other:
        Path("scratch/link").symlink_to(f"/proc/{other.pid}")
        code = each_fails(
            f"os.killpg({other.pid}, 15)",
            f"signal.pidfd_send_signal(os.pidfd_open({other.pid}), 15)",
            f"fcntl.fcntl(socket.socket(), fcntl.F_SETOWN, {other.pid})",
            f"resource.prlimit({other.pid}, resource.RLIMIT_NOFILE, (0, 0))",
            f"os.setpriority(os.PRIO_PROCESS, {other.pid}, 19)",
            f"open('/proc/{other.pid}/fd/0', 'w')",
            f"open('{candidate.scratch}/link/environ').read()",
            "os.kill(os.getppid(), 0)",
        )

        assert candidate.confined(code) == Outcome(0, "", [])
        assert other.poll() is None


@on_each_kernel
def test_processes_outside_are_listed_like_another_users(candidate):
    code = f"""
import psutil
seen = {{each.pid: each.info for each in psutil.process_iter(['name', 'cmdline', 'environ'])}}
assert seen[{os.getpid()}] == dict(name={psutil.Process().name()[:15]!r}, cmdline=None, environ=None)
assert open('/proc/{os.getpid()}/cgroup').read()
try: psutil.Process({os.getpid()}).send_signal({signal.SIGCONT:d})
except psutil.NoSuchProcess: print('refused')
"""

    assert candidate.confined(code) == Outcome(0, "refused", [])


@on_each_kernel
def test_a_removal_takes_neither_scratch_itself_nor_a_links_folder(candidate):
    code = each_fails(
        "os.rmdir('scratch')",
        "os.mkdir('scratch/a'); os.symlink('a', 'scratch/link'); os.rmdir('scratch/link/')",
        "os.rename('scratch/link/', 'scratch/b')",
        "os.utime('/dev/null')",
    )

    assert candidate.confined(code) == Outcome(0, "", [])
    assert sorted(path.name for path in candidate.scratch.iterdir()) == ["a", "link"]


def test_a_name_that_is_not_utf8_is_recorded_as_text(candidate):
    code = each_fails(r"open(b'caf\xe9', 'w')", r"socket.socket(socket.AF_UNIX).connect(b'\0\xff')")

    assert candidate.confined(code).attempts == [
        write(candidate.folder / r"caf\xe9"),
        connection(r"@\xff"),
    ]


def test_a_timer_that_restarts_calls_interrupts_none(candidate):
    code = """
import os, signal
signal.signal(signal.SIGALRM, lambda *_: None); signal.siginterrupt(signal.SIGALRM, False)
signal.setitimer(signal.ITIMER_REAL, 0.0005, 0.0005)
for _ in range(100): os.mkdir('scratch/a'); os.rmdir('scratch/a')
signal.setitimer(signal.ITIMER_REAL, 0)
"""

    assert candidate.confined(code) == Outcome(0, "", [])


def test_an_error_in_the_watcher_ends_the_command(candidate, monkeypatch, caplog):
    broken = "import launcher.network; launcher.network.Network._connect = None; main()"
    monkeypatch.setattr(process, "_LAUNCH", process._LAUNCH.replace("main()", broken))
    with socket.create_server(("127.0.0.1", 0)) as server:
        code = f"import socket, time; time.sleep(0.1); socket.create_connection({server.getsockname()})"

        assert candidate.confined(code).status == -signal.SIGKILL
        assert not is_readable(server)
    assert "its watcher failed: TypeError" in caplog.text


def test_shared_memory_is_private_and_may_hold_scratch():
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        outcome = Candidate(Path(folder)).confined("open('beside', 'w'); open('scratch/kept', 'w')")

        assert outcome == Outcome(0, "", [])
        assert sorted(path.name for path in Path(folder).rglob("*")) == ["kept", "scratch"]


def test_the_child_has_only_its_environment_and_no_capabilities(candidate, monkeypatch):
    monkeypatch.setenv("LIVE_KEY", "secret")

    outcome = candidate.confined(
        "print(open('/proc/self/environ').read(), open('/proc/self/status').read())"
    )

    environment = outcome.output.rpartition("\0")[0].split("\0")
    assert dict(pair.split("=") for pair in environment) == candidate.environment
    for kind in ("Inh", "Prm", "Eff", "Bnd", "Amb"):
        assert f"Cap{kind}:\t0000000000000000" in outcome.output


@on_each_kernel
def test_a_process_outside_is_neither_read_nor_signalled(candidate):
    with subprocess.Popen(
        [sys.executable, "-c", "input()"], stdin=subprocess.PIPE, env={"KEY": "secret"}
    ) as other:
        read = f"assert 'secret' in open('/proc/{other.pid}/environ').read()"
        end = f"import os; os.kill({other.pid}, 15)"

        assert (candidate.confined(read).status, candidate.confined(end).status) == (1, 1)
        assert other.poll() is None
        candidate.unconfined(read)
        candidate.unconfined(end)
        assert other.wait() == -signal.SIGTERM


@pytest.mark.parametrize(
    ("code", "status"), [("raise SystemExit(7)", 7), ("import os; os.kill(os.getpid(), 15)", -15)]
)
def test_the_exit_status_is_the_commands(candidate, code, status):
    assert candidate.confined(code).status == status


def test_attempts_are_taken_once_without_repeats_and_bounded(candidate):
    ours, theirs = socket.socketpair()
    ours.setblocking(False)
    code = f"""
import contextlib, socket
control = socket.socket(fileno={theirs.fileno()})
while names := control.recv(9999).split():
    for name in names:
        with contextlib.suppress(OSError):
            open(name, 'w')
    control.send(b'!')
"""

    async def converse():
        child = await candidate.start(code, pass_fds=[theirs.fileno()])
        taken = []
        for names in ("a b a", "scratch/c", "a", " ".join(map(str, range(1000)))):
            ours.send(names.encode())
            await asyncio.get_running_loop().sock_recv(ours, 1)
            taken.append([Path(attempt.detail).name for attempt in await child.take_attempts()])
        await child.kill()
        return taken

    with ours, theirs:
        assert asyncio.run(converse()) == [["a", "b"], [], ["a"], [str(n) for n in range(100)]]


# Both processes hold the output open, so it ends only when both have.
LINGERING = "import os, time\nif not os.fork(): os.setsid(); os.write(1, b'!')\ntime.sleep(60)"


def test_kill_ends_every_descendant_and_frees_every_descriptor(candidate, serve):
    allow = [f"localhost:{serve().port}"]

    async def start_and_kill():
        before = len(os.listdir("/proc/self/fd"))  # noqa: PTH208
        reading, writing = os.pipe()
        child = await candidate.start(LINGERING, allow, output=writing)
        os.close(writing)
        assert os.read(reading, 1) == b"!"
        await child.kill()
        assert is_readable(reading)
        assert os.read(reading, 1) == b""
        os.close(reading)
        await child.kill()
        assert await child.wait() == -signal.SIGKILL
        assert len(os.listdir("/proc/self/fd")) <= before  # noqa: PTH208
        assert len(asyncio.all_tasks()) == 1

    asyncio.run(start_and_kill())


@pytest.mark.parametrize("victim", ["launcher", "reaper"])
def test_every_descendant_goes_with_the_sandboxs_own_processes(candidate, victim):
    async def start_and_kill():
        reading, writing = os.pipe()
        child = await candidate.start(LINGERING, output=writing)
        os.close(writing)
        assert os.read(reading, 1) == b"!"
        launcher = psutil.Process(child._launcher.pid)
        (launcher if victim == "launcher" else launcher.children()[0]).kill()
        await asyncio.wait_for(child.wait(), 20)
        assert is_readable(reading, within_s=10)
        assert os.read(reading, 1) == b""
        os.close(reading)

    asyncio.run(start_and_kill())


PARENT = """
import asyncio, os, pathlib, sys
from shadowloop.sandbox.process import start_confined
async def main():
    child = await start_confined([sys.executable, '-c', {code!r}], allow={allow!r}, environment={{}},
                                 scratch=pathlib.Path('scratch'), cwd=pathlib.Path(), output=1)
    await child.wait()
    print(*(attempt.detail for attempt in await child.take_attempts()))
{before}
asyncio.run(main())
"""


def test_the_child_and_its_files_go_with_the_parent(candidate):
    Path("scratch/notes").touch()
    code = PARENT.format(code=LINGERING, allow=[], before="")
    with subprocess.Popen(
        [sys.executable, "-c", code], stdout=subprocess.PIPE, bufsize=0
    ) as parent:
        assert parent.stdout.read(1) == b"!"
        parent.kill()

        assert is_readable(parent.stdout, within_s=10)
        assert parent.stdout.read() == b""
    assert list(Path("scratch").iterdir()) == []


# Like the default profiles of Docker and containerd, this forbids namespaces and `pidfd_getfd`.
AS_IN_A_CONTAINER = """
from shadowloop.sandbox.launcher import kernel, seccomp as bpf, syscalls
numbers, program = syscalls.syscall_numbers(), bpf.instruction(bpf.LOAD, 0)
mount = {'x86_64': 165, 'aarch64': 40}[os.uname().machine]
names = 'unshare setns pidfd_getfd ptrace process_vm_readv process_vm_writev bpf keyctl io_uring_setup'
for number in [mount, 442, *(numbers[name] for name in names.split())]:
    program += bpf.when(bpf.EQUALS, number, bpf._fail(1))
program += bpf.when(bpf.EQUALS, numbers['clone3'], bpf._fail(38))
program += bpf.when(bpf.EQUALS, numbers['clone'], bpf._choose(0, {}) + bpf.when(0x45, 0x7E020000, bpf._fail(1)))
kernel.prctl(38, 1, purpose='forbid new privileges')
kernel.call('syscall', numbers['seccomp'], 1, 0, bpf.pack(program + bpf._ALLOW), purpose='filter')
"""
WITH_STRICT_YAMA = "sys.modules[start_confined.__module__]._ptrace_scope = lambda: 2"


@pytest.mark.parametrize(
    "machine", [AS_IN_A_CONTAINER, WITH_STRICT_YAMA], ids=["container", "yama"]
)
def test_it_needs_no_root(serve, machine):
    python = shutil.which("python3", path="/usr/bin")
    if "CapEff:\t0000000000000000" in Path("/proc/self/status").read_text() or not python:
        pytest.skip("needs root, to become another user, and a Python that anyone may run")
    if machine == WITH_STRICT_YAMA and subprocess.run(["unshare", "-U", "true"]).returncode:
        pytest.skip("needs user namespaces")
    nobody, allowed, other = 65534, serve(), serve()
    code = f"""
import contextlib, socket
open('scratch/kept', 'w')
for port in ({allowed.port}, {other.port}):
    with contextlib.suppress(OSError):
        peer = socket.create_connection(('127.0.0.1', port)); assert peer.getpeername()[1] == port
        peer.send(b'1'); peer.recv(1)
with contextlib.suppress(OSError):
    open('ledger', 'w')
"""
    with tempfile.TemporaryDirectory() as folder:
        # The launcher's own files must be readable too, wherever the project is.
        copy = shutil.copytree(Path(process.__file__).parent, Path(folder, "package"))
        before = f"""
import concurrent.futures.thread
sys.modules[start_confined.__module__].__file__ = '{copy}/confined.py'
sys.executable = {python!r}
{machine}
os.setgroups([]); os.setgid({nobody}); os.setuid({nobody}); os.mkdir('scratch')
"""
        os.chown(folder, nobody, nobody)
        parent = PARENT.format(code=code, allow=[f"127.0.0.1:{allowed.port}"], before=before)
        output = subprocess.check_output([sys.executable, "-c", parent], cwd=folder, text=True)

        assert output.split() == [f"127.0.0.1:{other.port}", f"{folder}/ledger"]
        assert Path(folder, "scratch/kept").stat().st_uid == nobody
        assert not Path(folder, "ledger").exists()
    assert (allowed.received, other.received) == ([b"1"], [])


@pytest.mark.parametrize(
    "entry",
    [
        "model.test",
        "model.test:0",
        "model.test:70000",
        "http://model.test:80",
        "*.test:443",
        "::1:80",
        "1.2.3:80",
        "a..test:80",
    ],
)
def test_a_bad_allow_entry_is_named(candidate, entry):
    with pytest.raises(ShadowloopError, match="is not a host and a port") as raised:
        candidate.confined("pass", [entry])
    assert entry in str(raised.value)


def test_a_missing_program_is_named(candidate):
    start = start_confined(
        ["/no/python"], allow=[], environment={}, scratch=candidate.scratch, cwd=candidate.folder
    )
    with pytest.raises(ShadowloopError, match="No such file or directory: /no/python"):
        asyncio.run(start)


def test_the_command_never_runs_when_the_kernel_refuses_a_step(candidate):
    # The kernel lets a process have only one watcher.
    inner = PARENT.format(code="open('scratch/ran', 'w')", allow=[], before="")
    asks = "from shadowloop.sandbox.process import why_unavailable; print(why_unavailable())"
    candidate.environment["PYTHONPATH"] = os.pathsep.join(sys.path)

    outcome = candidate.confined(asks + inner)

    assert "inside another sandbox" in outcome.output
    assert "ShadowloopError: Cannot start a confined process" in outcome.output
    assert not (candidate.scratch / "ran").exists()
    candidate.unconfined(inner)
    assert (candidate.scratch / "ran").exists()


@pytest.mark.parametrize(
    ("fact", "value", "said"),
    [
        ("system", "Darwin", "macOS"),
        ("system", "Windows", "Windows"),
        ("release", "5.4.0-1", "5.9"),
        ("machine", "s390x", "s390x"),
    ],
)
def test_an_unsupported_system_is_refused_with_the_reason(
    candidate, monkeypatch, fact, value, said
):
    monkeypatch.setattr(process.platform, fact, lambda: value)

    assert said in why_unavailable.__wrapped__()
    with pytest.raises(ShadowloopError, match=said):
        candidate.confined("pass")


def test_a_python_built_without_memfd_can_confine(confinement, monkeypatch):
    monkeypatch.delattr("os.memfd_create", raising=False)

    assert why_unavailable.__wrapped__() is None
