"""Detection of secrets on a command line, whether it is one text or a list of arguments."""

import re
from collections.abc import Iterator, Sequence
from itertools import pairwise

from shadowloop.rules.masking.names import FieldRole, role_of

_LOGINS = dict.fromkeys(("--user", "--proxy-user", "--auth"), FieldRole.LOGIN)
# These short options take a secret. The same letters mean a port or a user to other programs.
_OPTIONS: dict[str, dict[str, FieldRole]] = {
    "curl": {"-u": FieldRole.LOGIN, "-U": FieldRole.LOGIN, "-b": FieldRole.CODE, **_LOGINS},
    **{name: {"-a": FieldRole.LOGIN, **_LOGINS} for name in ("http", "https")},
    **{
        name: {"-p": FieldRole.ATTACHED}
        for name in ("mysql", "mysqldump", "mysqladmin", "mariadb", "mariadb-dump", "7z")
    },
    **{
        name: {"-p": FieldRole.SECRET}
        for name in ("sshpass", "login", "mongo", "mongosh", "mongodump", "mongorestore", "twine")
    },
    **{
        name: {"-P": FieldRole.SECRET}
        for name in ("sqlcmd", "bcp", "zip", "unzip", "mosquitto_pub")
    },
    **{name: {"-w": FieldRole.SECRET} for name in ("ldapsearch", "ldapadd", "ldapmodify")},
    "redis-cli": {"-a": FieldRole.SECRET},
}
HINTS = (
    *("curl", "mysql", "mariadb", r"""7z[ "'\\\n]""", "sshpass", "mongo", "twine", "sqlcmd"),
    *("ldap", "redis-cli", "mosquitto_pub", r"-pass[^a-z]", r"-key ", r"-pin "),
    # The other programs have common words for names, so their options are looked for instead.
    r"""-[pa][ "'\\\n]""",
)

_QUOTED = r"""(?P<quote>\\*+["'])(?P<quoted>(?:(?!(?P=quote)).){0,500}+)(?P=quote)"""
# This matches one word of the shell. An escaped line break in a repr ends it too.
_ARGUMENT = re.compile(
    rf"""(?P<end>(?<!\\)\n|&&|[|;](?=\s))|{_QUOTED}|(?:[^\s"'`\\;]|;(?=\S)|\\(?![nrt\\"'\s]))++"""
)
_START = re.compile(
    rf"(?:(?<![\w.-])|(?<=\\n))(?:(?:{'|'.join(_OPTIONS)})(?:\.exe)?(?= )|--?[A-Za-z][\w-]*+(?= ))"
)
_SHORT_OPTIONS = re.compile(r"-[A-Za-z]{1,6}")


def argument_roles(arguments: Sequence[str | None]) -> Iterator[tuple[int, FieldRole]]:
    """Yield the index and role of each argument that an option makes a secret."""
    options: dict[str, FieldRole] = {}
    expected = FieldRole.NONE
    for index, argument in enumerate(arguments):
        role, expected = expected, FieldRole.NONE
        if not argument:
            continue
        if not argument.startswith("-"):
            if role:
                yield index, role
                if options is _OPTIONS["sshpass"]:
                    options = {}  # What follows is another program, with its own -p.
            else:
                program = argument.rpartition("/")[2].removesuffix(".exe")
                options = _OPTIONS.get(program, options)
            continue
        option, equals, _ = argument.partition("=")
        attached = options.get(argument[:2])
        if attached is FieldRole.ATTACHED or (attached and options is _OPTIONS["sshpass"]):
            if len(argument) > 2:
                yield index, FieldRole.ATTACHED
            elif attached is not FieldRole.ATTACHED:
                expected = attached
        elif ":" in argument and FieldRole.LOGIN in (attached, options.get(option)):
            yield index, FieldRole.LOGIN
        elif not equals:
            expected = options.get(argument) or _role_of_option(argument, options)


def secret_arguments_in(text: str) -> Iterator[tuple[int, int, FieldRole, bool]]:
    """Yield the start, end and role of each secret argument, and whether it is in quotes."""
    position = 0
    while start := _START.search(text, position):
        words: list[re.Match[str]] = []
        for word in _ARGUMENT.finditer(text, start.start()):
            position = word.end()
            if word["end"]:
                break
            words.append(word)
        values = [word["quoted"] if word["quote"] else word[0] for word in words]
        for index, role in argument_roles(values):
            word = words[index]
            yield *word.span("quoted" if word["quote"] else 0), role, bool(word["quote"])
        for before, word in pairwise(words):
            if not word["quote"]:
                continue
            if before[0] == "-p" and before.end() == word.start():  # As in mysql -p'a b'.
                yield *word.span("quoted"), FieldRole.SECRET, True
            elif before[0] == "--user=":
                yield *word.span("quoted"), FieldRole.LOGIN, True
            else:  # A command inside a command, as after `sh -c`.
                offset = word.start("quoted")
                for begin, end, role, is_quoted in secret_arguments_in(word["quoted"]):
                    yield offset + begin, offset + end, role, is_quoted


def _role_of_option(option: str, options: dict[str, FieldRole]) -> FieldRole:
    if (named := role_of(option)) >= FieldRole.SECRET:
        return named
    # Short options can be joined, as in `curl -su`.
    is_login = _SHORT_OPTIONS.fullmatch(option) and options.get(f"-{option[-1]}") is FieldRole.LOGIN
    return FieldRole.LOGIN if is_login else FieldRole.NONE
