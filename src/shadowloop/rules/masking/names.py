"""What a field's name, its parent and its siblings say about its value.

JSON, reprs, YAML, XML, tables and OTLP attributes all use these rules, so they are masked alike.
"""

import re
from collections.abc import Callable, Sequence
from enum import IntEnum
from functools import lru_cache

from shadowloop.records import attributes

# Wherever a name can give a secret's role, one of these matches the text in lower case. In
# protobuf, a string may be followed by a tag that reads as J or Z.
_END = (
    r"""(?:["'\\:=<>|_\x00-\x1fjz]|[,;.][a-z"\\]|\d\W|[*`]+[:=]| +[=:|"'\d]"""
    r"| (?:is|was|to):? [a-z]*[^a-z ]|$)"
)
HINTS = (
    *("pass(?:w|phrase|code)", f"pass{_END}", f"pwd{_END}", r"""pw["'\\:=>\x12]"""),
    *("secret", "credential"),
    *(f"key(?:s?{_END}|value|id)", "token(?:[^s]|$)", r"""tokens(?:\\*["']|:\s*[\[\\-])"""),
    *("authorization", f"auth{_END}", r"auth\(", "cookie", "cv[vc]2?(?:[^a-z0-9]|$)"),
    *(f"pin{_END}", f"otp{_END}", "security.?(?:code|answer)", "server_url", r"headers[.\x12]"),
    *(f"{kind}.?tokens" for kind in ("access", "refresh", "auth", "api", "session", "bearer")),
    *("mnemonic", f"jwt{_END}", r"""sensitive\\*["']""", "securestring", "seed.?phrase"),
    *("recovery.?(?:phrase|codes)", "backup.?codes", "api.?key"),
)

CARD_WORDS = (
    "cards?|creditcard|cardnumber|cardno|cc|ccn|ccnum|pan|visa|mastercard|amex|discover|credit|debit"
    "|karte|kreditkarte|carte|tarjeta"
)
# A number right after one of these is an id.
NUMBERED_THINGS = (
    "order|invoice|ticket|booking|reservation|shipment|parcel|tracking|transaction|confirmation"
    "|case|conversation|thread|session|user|customer|member|subscriber|sku|imei|iccid|serial|barcode"
)
# These need a word such as "number" after them.
OTHER_THINGS = (
    "reference|ref|run|call|trace|request|message|chat|item|product|part|policy|claim|receipt"
    "|package|delivery|return|refund|purchase|po|client|employee|patient|device|job|event|record"
)
PHONE_WORDS = "(?:tele|cell)?phone|mobile|fax"
ID_WORDS = "id|uid|uuid|guid|identifier"
NUMBER_WORDS = "number|num|no|nr|ref|reference|code"

_NOT_A_CREDENTIAL = (
    "page|paging|pagination|next|prev|previous|cursor|continuation|sync|resume|idempotency"
    "|max|min|total|num|count|input|output|prompt|completion|reasoning|cached|first|last|per"
    "|eos|bos|pad|unk|sep|cls|mask|stop|start|end|special|cancel|cancellation|from|to|base|quote"
)
_KEY_OWNERS = (
    "openai|anthropic|gemini|google|aws|azure|stripe|service|admin|client|consumer|deploy|hmac|jwt"
    "|webhook|ssh|gpg|tls|ssl"
)
# In the environment, a name such as SHOP_KEY is a credential. In a record it is mostly an id.
_ENVIRONMENT_KEY = re.compile(r"(?<!PUBLIC)(?<!PRIMARY)(?<!CACHE)(?<!PROJECT)[_-]KEYS?$")
_WORD = re.compile(r"[A-Z]{2,}s(?![a-z])|[A-Z]?[a-z]+\d*|[A-Z]+\d*(?![a-z])")
# A secret's name still names the secret when these words follow it.
_VARIANT = re.compile(
    r"(?:\d|(?<=\w) (?:value|string|hash|base|base64|b64|plain|plaintext|confirm|confirmation"
    r"|again|old|new|prod|production|staging|dev|test|live|field|input|textbox))+$"
)
_TOOL_HEADERS = re.compile(r"(?:\btools?|mcp\w*)\.(?:[\w.]+\.)?headers(?:\.|$)")
_MAX_NAME_CHARS = 120
_SUBJECTS = frozenset(
    {*attributes.USERS, attributes.CONVERSATION, attributes.CASE, "session.id", "case"}
    | {"mlflow.traceTag.session_id"}
)

_LABEL_KEYS = frozenset(
    {"name", "key", "k", "header", "field", "label", "type", "id", "selector", "element"}
    | {"variable", "var", "env", "param", "parameter", "setting", "property"}
)
VALUE_ENDINGS = ("value", "Value", "VALUE", "values", "Values")
_VALUE_KEYS = frozenset({"value", "values", "val", "v", "text", "default", "stringvalue"})
_PARTS_OF_A_SECRET = _VALUE_KEYS | {"key", "data", "raw", "plain", "old", "new", "current"}
_DESCRIPTION = re.compile(
    r"(?:name|type|kind|description|title|label|format|pattern|status|state|error|message|hint"
    r"|scope|role|owner|user|login|email|url|uri|host|path|file|domain|region|provider|source"
    r"|version|algorithm|encoding|policy|strength|placeholder|ref|from|method|mode|required"
    r"|created|updated|expire|expiry|changed|used|date|time|(?:_|(?-i:(?=A)))at|_by|_on|arn)s?$",
    re.IGNORECASE,
)
_SCHEMA_TYPES = frozenset({"string", "integer", "number", "boolean", "object", "array"})
_MODEL_TOKEN_SIBLINGS = frozenset(
    {"logprob", "log_prob", "logProbability", "prob", "probability", "token_id", "pos", "lemma"}
    | {"start", "offset"}
)

_SIGNATURE = re.compile(r"(?:redacted:)?(?:[A-Za-z0-9+/]{40,}+|[\w-]{200,}+)={0,2}", re.ASCII)
_SCHEME = re.compile(r"(?i:bearer|basic|token|apikey|bot|negotiate|ntlm) (?=\S+$)")
_COMMON_WORDS = """
    a an and any are as at be by can for from has have here how i if in is it its may must no not
    now of on or our please should so still that the then there this to too was we what when which
    will with yes you your none null nil true false undefined unknown unset empty blank n/a
    ok okay fine good bad valid invalid correct incorrect wrong right weak strong short long safe
    secure insecure required optional missing pending approved denied declined granted failed
    expired enabled disabled active inactive changed unchanged updated reset set sent hidden
    redacted default same different new old out below above important necessary mandatory ready
    str string int integer bool boolean bytes text object dict list number option flag argument
    password secret token key value
"""
COMMON_WORDS = frozenset(_COMMON_WORDS.split())
_NO_TOKEN = re.compile(
    r"[A-Z]{2,5}|[\d.]{1,5}|0x[0-9a-fA-F]{40}|[<\[].*[>\]]|(?:~|\.{0,2})(?:/[a-z][\w.-]*+)+/?|\w{1,3}"
)
_HAS_SETTING = re.compile(r"[\w.-]=[^\s=]")
_CODE = re.compile(r"(?=.*[A-Za-z])(?=.*(?:\d|\w[:!@#$%^&*+_]|\w-\w+-))[!-~]{6,}")
_LONG_RUN = re.compile(r"[A-Za-z0-9+]{14,}")
_NUMBER = re.compile(r"-?[\d.]+")
_NAME = re.compile(r"[A-Za-z_ .-]+")


class FieldRole(IntEnum):
    """What a field's value is taken to be. `SECRET` and the roles after it may be secrets."""

    SIGNATURE = -1
    """A provider's seal on a model's reasoning. It is ciphertext, which a mask would only break."""
    NONE = 0
    PUBLIC = 1
    """Paging, or a model's own tokens. A `token` inside it is no secret."""
    ID = 2
    SUBJECT = 3
    """The id of a user, a conversation or a case, by which a run is found and erased."""
    LABELS = 4
    CARD = 5
    PHONE = 6
    SERVER_URL = 7
    SECRET = 8
    """Any value is a secret."""
    ALL_SECRET = 9
    """Every value inside it is a secret, whatever its own name."""
    SECRET_TEXT = 10
    """Any value but a number, for the parts of a secret such as `{"secrets": {"db": ...}}`."""
    TOKEN = 11
    """Any single word but a count, a symbol such as ETH, or a status."""
    CODE = 12
    """A single word that has a digit or a symbol."""
    OPAQUE = 13
    """Only a long run of letters and digits."""
    PIN = 14
    LOGIN = 15
    """What follows the user's name, as in `bob:password`."""
    ATTACHED = 16
    """What follows a short option, as in `-ppassword`."""


# Each is matched against a name's words, in lower case with a space before each. The first wins.
_ROLES = [
    (re.compile(pattern), role)
    for pattern, role in (
        (r"^ (?:has|is|show|use|needs?|requires?|forgot|no) ", FieldRole.NONE),
        (rf" (?:{_NOT_A_CREDENTIAL}) (?:\w+ )?(?:tokens?|keys?)$", FieldRole.PUBLIC),
        (r" (?:pagination|paging|cursor|page|page info|logprobs|usage)$", FieldRole.PUBLIC),
        (
            r"(?:pass ?(?:word|wd|phrase|code)|secret|cv[vc]|security (?:code|answer)|mnemonic)s?$",
            FieldRole.SECRET,
        ),
        (r"(?:api|secret|private|access|signing|encryption|master) ?keys?$", FieldRole.SECRET),
        (r" (?:account|shared|subscription|license|auth|app) ?keys?$| key data$", FieldRole.TOKEN),
        (
            r"(?:access|refresh|auth|authorization|api| id|session|bearer) ?tokens?$",
            FieldRole.SECRET,
        ),
        (r" (?:seed|recovery) phrase$| (?:recovery|backup) codes$", FieldRole.SECRET),
        (
            r"(?:token|authorization|pwd| pw| jwt)$|^ pass$|(?:store|key|require)pass$",
            FieldRole.TOKEN,
        ),
        (
            r" (?:db|smtp|e?mail|admin|user|root|\w*sql|pg|redis|ftp|ssh|proxy) ?pass$",
            FieldRole.SECRET,
        ),
        (r"(?:cookie|credential)s?$| (?:tokens|auth|pass)$", FieldRole.CODE),
        (rf" (?:{_KEY_OWNERS}) keys?$", FieldRole.OPAQUE),
        (r" (?:pin|otp|totp)$", FieldRole.PIN),
        (rf" (?:{PHONE_WORDS})(?: ?(?:number|no))?$", FieldRole.PHONE),
        (rf" (?:{CARD_WORDS})(?: (?:{ID_WORDS}|{NUMBER_WORDS})s?)?$", FieldRole.CARD),
        (rf" (?:{ID_WORDS}|hash)s?$| (?:{NUMBERED_THINGS})s?$", FieldRole.ID),
        (rf" (?:{NUMBERED_THINGS}|{OTHER_THINGS}) ?(?:id|{NUMBER_WORDS})s?$", FieldRole.ID),
        (r" server url$", FieldRole.SERVER_URL),
    )
]


def role_of(name: str) -> FieldRole:
    """Return the role of a value that has this name, which may be a path with dots."""
    return _role_of(name[-_MAX_NAME_CHARS:])


@lru_cache(maxsize=1024)
def attribute_role(name: str) -> FieldRole:
    """Return the role of a span's attribute, or of a transcript's own field."""
    if name in (attributes.LABELS, "labels"):
        return FieldRole.LABELS
    return FieldRole.SUBJECT if name in _SUBJECTS else role_of(name)


def paired_role(name: str, text_of: Callable[[str], object]) -> FieldRole | None:
    """Return the role that a sibling gives, as `env.0.name` does to `env.0.value`."""
    stem = name.removesuffix("s")[: -len("value")]
    for label in ("name", "key", "Name", "Key", "NAME", "KEY"):
        text = text_of(stem + label)
        if isinstance(text, str) and (role := label_role(label.lower(), text)):
            return role
    return None


def label_role(key: str, text: str | None) -> FieldRole:
    """Return the role that a field such as `"name": "password"` gives to its sibling `value`."""
    if not text or len(text) > _MAX_NAME_CHARS or key.lower() not in _LABEL_KEYS:
        return FieldRole.NONE
    return FieldRole.NONE if "[masked:" in text else role_of(text)


def roles_in_mapping(
    outer: FieldRole, keys: Sequence[str], texts: Sequence[str | None]
) -> list[FieldRole]:
    """Return the role of each field of a mapping whose own role is `outer`.

    `texts` has each field's value, or None where that is a list or another mapping.
    """
    fields = dict(zip(keys, texts, strict=True))
    labelled = max(map(label_role, keys, texts), default=FieldRole.NONE)
    is_public = outer is FieldRole.PUBLIC or not _MODEL_TOKEN_SIBLINGS.isdisjoint(fields)
    is_schema = fields.get("type") in _SCHEMA_TYPES or "anyOf" in fields
    kinds = fields.get("type"), fields.get("Type")
    if "SecureString" in kinds or fields.get("sensitive") in ("true", "True"):
        labelled = FieldRole.SECRET

    def role(key: str) -> FieldRole:
        own, lower = role_of(key), key.lower()
        if outer is FieldRole.ALL_SECRET:
            return outer
        is_seal = key == "signature" and kinds[0] in ("reasoning", "thinking")
        if is_seal and not outer and _SIGNATURE.fullmatch(fields[key] or ""):
            return FieldRole.SIGNATURE
        if outer is FieldRole.ID and lower in ("number", "no", "reference", "code"):
            return outer
        if is_public and lower in ("token", "tokens"):
            return FieldRole.PUBLIC
        if outer is FieldRole.LABELS and key in attributes.USER_LABELS:
            return FieldRole.SUBJECT
        if key.endswith(VALUE_ENDINGS) and (paired := paired_role(key, fields.get)):
            return max(paired, own)
        if lower in _VALUE_KEYS and (labelled or outer):
            return labelled if labelled >= FieldRole.SECRET or not outer else outer
        if key in ("data", "stringData") and fields.get("kind") == "Secret":
            return FieldRole.ALL_SECRET
        if own is FieldRole.NONE and outer is FieldRole.PUBLIC:
            return outer
        if own or outer < FieldRole.SECRET or is_schema:
            return own
        if lower in _PARTS_OF_A_SECRET:
            return FieldRole.NONE if lower == "key" and "value" in fields else outer
        if _DESCRIPTION.search(key[-20:]):
            return FieldRole.NONE
        return FieldRole.SECRET_TEXT if outer <= FieldRole.SECRET_TEXT else FieldRole.OPAQUE

    return [role(key) for key in keys]


def roles_in_list(outer: FieldRole, name: str, texts: Sequence[str | None]) -> list[FieldRole]:
    """Return the role of each item of a list. `name` is its key, or empty inside another list."""
    roles = [outer] * len(texts)
    is_pair = len(texts) == 2
    if is_pair and name.lower() == "auth":
        return [FieldRole.NONE, FieldRole.SECRET]
    may_alternate = is_pair or "header" in name.lower()
    if outer not in (FieldRole.NONE, FieldRole.SECRET_TEXT) or not may_alternate:
        return roles
    for index in range(1, len(texts), 2):
        role = label_role("name", texts[index - 1])
        # In `"required": ["password", "name"]`, both are names.
        is_name = name and "header" not in name.lower() and _NAME.fullmatch(texts[index] or "")
        if role and not is_name and " " not in (texts[index - 1] or ""):
            roles[index] = role
    return roles


def secret_start(role: FieldRole, value: str) -> int | None:
    """Return where the secret begins in a value with this role, or None if it holds none."""
    if role < FieldRole.SECRET or not value.strip():
        return None
    if role is FieldRole.LOGIN:
        return value.find(":") + 1 or None
    if role is FieldRole.ATTACHED:
        return 2
    if scheme := _SCHEME.match(value):
        return None if value[scheme.end() :] in COMMON_WORDS else scheme.end()
    return 0 if _is_secret(role, value) else None


@lru_cache(maxsize=4096)
def _role_of(name: str) -> FieldRole:
    if _TOOL_HEADERS.search(name):
        return FieldRole.SECRET_TEXT
    words = "".join(f" {word.lower()}" for word in _WORD.findall(name))
    plain = _VARIANT.sub("", words)
    if plain != words and (role := _role_of_words(plain)) >= FieldRole.SECRET:
        return role
    role = _role_of_words(words)
    if role is FieldRole.NONE and _ENVIRONMENT_KEY.search(name):
        return FieldRole.OPAQUE
    parent, _, last = name.rstrip(".0123456789").rpartition(".")
    if role is FieldRole.NONE and parent and _role_of(parent) >= FieldRole.SECRET:
        if last.lower() in _PARTS_OF_A_SECRET:
            return _role_of(parent)
        return FieldRole.NONE if _DESCRIPTION.search(last) else FieldRole.OPAQUE
    return role


def _role_of_words(words: str) -> FieldRole:
    return next((role for pattern, role in _ROLES if pattern.search(words)), FieldRole.NONE)


def _is_secret(role: FieldRole, value: str) -> bool:
    if role in (FieldRole.SECRET, FieldRole.ALL_SECRET):
        return True
    if role is FieldRole.SECRET_TEXT:
        return not _NUMBER.fullmatch(value)
    if role is FieldRole.PIN:
        return value.isdecimal() and 4 <= len(value) <= 8
    is_one_word = len(value.split(maxsplit=1)) == 1
    if role is FieldRole.OPAQUE:
        runs = _LONG_RUN.findall(value) if is_one_word and "://" not in value else ()
        return any(not run.isalpha() and not run.isdecimal() for run in runs)
    if not is_one_word:
        words = value.split(maxsplit=4)
        is_coded = role is FieldRole.TOKEN and len(words) < 4 and any(map(_CODE.fullmatch, words))
        return is_coded or _HAS_SETTING.search(value) is not None
    if role is FieldRole.CODE:
        return bool(_HAS_SETTING.search(value) or _CODE.fullmatch(value))
    is_common = value in COMMON_WORDS or (value.istitle() and value.lower() in COMMON_WORDS)
    return not (is_common or _NO_TOKEN.fullmatch(value))
