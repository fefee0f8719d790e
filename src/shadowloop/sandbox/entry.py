"""A candidate's entry: its code, the Python that runs it, and the variables that it gets."""

import os
import re
import sys
from collections.abc import Iterable
from pathlib import Path
from urllib.parse import urlsplit

from pydantic import Field, field_validator

from shadowloop.records.base import derive_id
from shadowloop.records.errors import InputError
from shadowloop.records.tables import DEFAULT_PORTS, ConfigTable, FunctionName, origin

# These variables say where things are, and grant no access.
_ALWAYS_PASSED = ("PATH", "LANG", "LC_ALL", "TZ", "SSL_CERT_FILE", "SSL_CERT_DIR", "SYSTEMROOT")
_NO_SIDE_EFFECTS = {
    "PYTHONDONTWRITEBYTECODE": "1",
    "OTEL_SDK_DISABLED": "true",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
}
# By a pattern for a provider's address: the keys that an entry gets without `env`, the variable
# that says whose keys they are, and the other settings that its client needs.
_PROVIDERS = {
    r"api\.openai\.com:443": (("OPENAI_API_KEY",), "OPENAI_BASE_URL", ()),
    r"api\.anthropic\.com:443": (("ANTHROPIC_API_KEY",), "ANTHROPIC_BASE_URL", ()),
    r"generativelanguage\.googleapis\.com:443": (
        ("GOOGLE_API_KEY", "GEMINI_API_KEY"),
        "GOOGLE_GEMINI_BASE_URL",
        (),
    ),
    # AWS access keys open more than Bedrock, so they are passed only by name.
    r"bedrock-runtime(-fips)?\.[a-z\d-]+\.amazonaws\.com:443": (
        ("AWS_BEARER_TOKEN_BEDROCK",),
        "AWS_ENDPOINT_URL_BEDROCK_RUNTIME",
        ("AWS_REGION", "AWS_DEFAULT_REGION"),
    ),
}


class EntrySettings(ConfigTable):
    """The keys of a candidate's table that say how its entry is run."""

    entry: FunctionName | None = None
    """The function that plays one turn, as `module:function`. It runs in a sandbox, in run mode."""
    python: str | None = None
    """An interpreter, or the folder of a virtual environment. The default is this process's."""

    allow: tuple[str, ...] = ()
    """The endpoints that the entry may connect to, each as `host:port`."""

    env: tuple[str, ...] = ()
    """The names of the environment variables that the entry gets."""

    unconfined: bool = False
    """Whether to run the entry without the sandbox."""

    folder: Path = Field(default=Path(), exclude=True)
    """The folder in which the entry's module is looked for."""

    code: str = Field(default="", exclude=True)
    """A digest of that module, or empty if it was not found there."""

    @field_validator("allow")
    @classmethod
    def _hosts_and_ports(cls, allow: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(_host_and_port(endpoint.strip()) for endpoint in allow)


def entry_python(settings: EntrySettings) -> Path:
    """Return the interpreter that runs the entry."""
    if settings.python is None:
        return Path(sys.executable)
    path = settings.folder / Path(settings.python).expanduser()
    return (path / "bin" / "python" if path.is_dir() else path).absolute()


def entry_environment(settings: EntrySettings) -> dict[str, str]:
    """Return the entry's environment. Raises `InputError` if a variable cannot be passed on."""
    for name in settings.env:
        if name not in os.environ:
            raise InputError(f"the environment variable {name} is not set")
    requested = settings.env or [name for host in settings.allow for name in _variables_for(host)]
    search_path = () if settings.python else ("PYTHONPATH",)
    passed = (*_ALWAYS_PASSED, *search_path, *requested)
    environment = {name: os.environ[name] for name in passed if name in os.environ}
    if "AWS_BEARER_TOKEN_BEDROCK" in environment:
        # boto3 would still ask the machine's metadata service for credentials, which is a finding.
        environment.setdefault("AWS_EC2_METADATA_DISABLED", "true")
    return environment | _NO_SIDE_EFFECTS


def code_digest(folder: Path, function: str) -> str:
    """Return a digest of the module or package of `module:function`, or "" if it is elsewhere."""
    module = module_path(folder, function)
    return source_digest([module.with_suffix(".py"), *sorted(module.rglob("*.py"))])


def module_path(folder: Path, function: str) -> Path:
    """Return where the module of `module:function` would be in `folder`, without a suffix."""
    return folder.joinpath(*function.partition(":")[0].split("."))


def source_digest(files: Iterable[Path]) -> str:
    """Return a digest of the files that exist, whatever their line endings, or "" if none does."""
    sources = [file.read_bytes().replace(b"\r\n", b"\n") for file in files if file.is_file()]
    return derive_id(*sources) if sources else ""


def _variables_for(host_and_port: str) -> tuple[str, ...]:
    """Return the variables with the keys of a well-known provider, if this is one's address.

    Raises `InputError` if they hold the key of a gateway instead.
    """
    found = (row for pattern, row in _PROVIDERS.items() if re.fullmatch(pattern, host_and_port))
    keys, url_variable, others = next(found, ((), "", ()))
    url = os.environ.get(url_variable, "").strip()
    for key in keys:
        if url and key in os.environ and origin(url) != origin(f"https://{host_and_port}"):
            raise InputError(
                f"{url_variable} names another endpoint than {host_and_port}, so {key} is not "
                "passed on; list the variables that the entry needs in env"
            )
    return (*keys, *others)


def _host_and_port(written: str) -> str:
    address = urlsplit(written if "://" in written else f"//{written}")
    host, port = address.hostname, address.port or DEFAULT_PORTS.get(address.scheme)
    if not host or not port or not written.isprintable() or set(host) & set("* "):
        raise ValueError(
            f'write one host and its port, as in "api.openai.com:443", not "{written}"'
        )
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
