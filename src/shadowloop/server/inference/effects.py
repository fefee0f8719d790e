"""Tells whether a tool reads, writes or hands off. Where the evidence is unclear, it writes.

A read that counts as a write makes the gate stricter than it need be. A write that counts as a read
lets a harmful candidate through. So any sign of a change outweighs every sign of a read.

No reason quotes the traffic, except for words that are in the lists of `words.py`.
"""

import re
from collections.abc import Collection, Iterator, Sequence
from itertools import pairwise, takewhile
from typing import Any, NamedTuple

from shadowloop.formats.values import items
from shadowloop.records.runs import Effect
from shadowloop.rules.comparison.arguments import name_words
from shadowloop.server.inference import words as known
from shadowloop.server.inference.traffic import Tool

_ANY_WRITE = known.WRITE_VERBS | known.WRITE_VERBS_OR_NOUNS
_ANY_READ = known.READ_VERBS | known.WEAK_READ_VERBS
_MAX_TEXT_CHARS = 4000
_NAMESPACE = re.compile(r"_{2,}|[./:]")

_SENTENCE_END = re.compile(r"[.!?;:]\s|\n|\s-\s")
# What stands before the verb, as in "Use this tool to" and "A function that".
_OPENING = re.compile(
    r"\W*(?:(?:(?:you can |please )?(?:use|call) (?:this|it)(?: \w+)?|used|useful) (?:to|for) "
    r"|(?:(?:this|the|an?) )?(?:tools?|function|endpoint|method|api|action|command) "
    r"(?:(?:is )?used (?:to|for) |that |which |to |for )?|this |it )?"
    r"(?:(?:allows|lets|enables|helps) (?:you|users?|the \w+)(?: to)? |will |can |\w{4,}ly )*"
    r"(?:(?:perform|execute|run|conduct)s? an? (?:\w+ ){0,2}(?=search\b|lookup\b))?"
)
_NEGATED = re.compile(r"(?:\b(?:not|never|without|nor|cannot|no side)|n't)\b[^,]*?(?=,| but |$)")
_LEADS_TO_VERB = frozenset(
    ["and", "or", "then", "also", "will", "it", "by", "but", "may", "can", ",", "otherwise"]
)
_FOLLOWS_VERB = frozenset(
    ["a", "an", "the", "it", "them", "one", "all", "each", "any", "its", "their", "this", "new"]
)
_FOLLOWS_NOUN = known.PREPOSITIONS | {"", ",", "about", "and", "or", "are", "that", "can", "have"}
_PASSIVE = re.compile(r"\b(?:is|are|be|gets?)(?: also| then| \w+ly)? (\w+ed|sent|paid|made)\b")
_CONDITION = re.compile(r"\b(?:that|which|whether|if|when|who|what|how|where|must|should|can)\b")
_SIDE_EFFECT = re.compile(r"\b(?:side.effects?|irreversibl\w+|destructive|be undone)\b")
_WRITING_SQL = re.compile(
    r"(?:^|;)\s*(?:insert\s+into|update\s+\S+\s+set|delete\s+from|(?:drop|alter|create|truncate)"
    r"\s+(?:table|index|view|database)|mutation\s*[\w{(])",
    re.IGNORECASE,
)
_SELECT = re.compile(r"\s*select\s.{1,2000}?\sfrom\s", re.IGNORECASE | re.DOTALL)
_DATABASE = re.compile(r"\b(?:sql\w*|\w+sql|postgres\w*|database|db|cypher|graphql)\b")
_REPORT_OF_CHANGE = re.compile(r"successfully (\w+ed|sent)\b|\b(\w+ed|sent) successfully|^(\w+ed) ")
_HANDS_OFF = re.compile(
    r"\bhand(?:s|ing)?[ -]?(?:off|over) to\b|\b(?:transfer|hand|escalate|pass|route|connect)\w* "
    r"(?:(?:off|over|the|this|a|current) )*(?:user|customer|caller|conversation|chat|call|control) "
    r"(?:off |over |back )?(?:to|with)\b|\b(?:transfer|escalate)s? to (?:a|an|the) (?:human|live)"
)


class Classification(NamedTuple):
    """A tool's effect, and the evidence for it."""

    effect: Effect
    reason: str
    is_unsure: bool = False
    """True for a write that may well be a read."""


def classify(tool: Tool) -> Classification:
    """Return a tool's effect: from the SDK, or else from annotations, name and description."""
    by_call = {made.call.effect for made in tool.calls if made.call.effect}
    declared = tool.declared_effects | by_call
    # An offered tool with a fixed effect is declared as a whole, so this one's is a function.
    if len(declared) > 1 or (by_call - {"write"} and tool.schemas and not tool.declared_effects):
        return Classification("write", "the SDK gives each call its own effect, which comes first")
    if declared:
        return Classification(declared.pop(), "declared in the SDK")

    *namespaces, last = [part for part in _NAMESPACE.split(tool.name) if part] or [""]
    name = name_words(last)
    sentences = [part for text in sorted(tool.descriptions) for part in _sentences(text)]
    if reason := _handoff_reason(tool, name, sentences):
        return Classification("handoff", reason)
    if False in tool.read_only_hints:
        return Classification("write", "its MCP annotations say that it changes something")

    prefix = [word for part in namespaces for word in name_words(part)]
    verbs = _ANY_WRITE
    if True in tool.read_only_hints:  # Its author's word gives way only to a plain contradiction.
        verbs, sentences = verbs - known.NEUTRAL_VERBS, sentences[:1]
    in_name = next(_changes_in_name([*prefix, *name], name, verbs), None)
    in_description = next(_changes_in_description(sentences, verbs), None)
    in_use = next(_changes_in_use(tool), None)
    if change := in_name or in_use or in_description:
        if True in tool.read_only_hints:
            return Classification("write", f"annotated as read-only, but {change}", is_unsure=True)
        is_named_as_read = not in_name and not _ANY_READ.isdisjoint(name[:1])
        return Classification("write", change, is_unsure=is_named_as_read and not in_use)
    if True in tool.read_only_hints:
        return Classification("read", "its MCP annotations say readOnlyHint")
    return _by_wording(tool, name)


def _by_wording(tool: Tool, name: Sequence[str]) -> Classification:
    """Classify a tool that shows no sign of a change. It still needs a sign of a read."""

    def unsure(reason: str) -> Classification:
        return Classification("write", reason, is_unsure=True)

    if doubt := next(_doubts(tool, name), None):
        return unsure(doubt)
    openings = [next(_sentences(text), [""]) for text in sorted(tool.descriptions)]
    if any(_begins_with_other_verb(opening) for opening in openings):
        return unsure("its description begins with a verb that may mean a change")

    at = next((index for index, word in enumerate(name) if word in _ANY_READ), len(name))
    verb, subject = "".join(name[at : at + 1]), _subject(name)
    names_information = _base(subject, known.INFORMATION) is not None
    if not verb and (
        subject in _ANY_WRITE or (name and name[0] in _ANY_WRITE and not names_information)
    ):
        return unsure("a word of its name may mean a change")
    reading = known.READ_VERBS - {"is", "has", "can", "does"}
    if verb != "verify":  # A verification often sends a code, or marks an account.
        reading |= {"show", "check", "display"}
    if names_information:  # Most languages for queries can also change data.
        reading |= {"query"}
    if verb and _ANY_WRITE.isdisjoint(name[:at]):
        reading |= known.DESCRIBING_VERBS
    described = [_base(opening[0], reading) for opening in openings]
    is_described = bool(described) and all(described)

    is_acquired = subject in known.ACQUIRED or not {"new", "next"}.isdisjoint(name)
    if is_acquired and verb in ("", "get", "fetch", "retrieve") and not names_information:
        # "Get a refund" explains no more than `get_refund` does.
        tells = [_base(word, known.INFORMATION) for opening in openings for word in opening]
        is_looked_up = verb and not {"get", *known.DESCRIBING_VERBS} & set(described)
        if not (is_described and (is_looked_up or (verb and any(tells)))):
            return unsure("its name may mean that something is obtained, and not only looked up")
    if is_described:
        if not names_information and any(map(_is_other_sense, openings)):
            return unsure(f'"{described[0]}" may mean an action here, as with a bag or an offer')
        return Classification("read", f'its description begins with "{described[0]}"')
    if _is_named_as_read(name, at, names_information):
        return Classification("read", f'its name has the verb "{verb}"')
    return unsure("nothing shows that it only reads")


def _is_other_sense(opening: Sequence[str]) -> bool:
    """Return whether a verb of reading may mean an action, as it does in "count a vote"."""
    verb = _base(opening[0], ["list", "check", "count", "show", "display", "get"])
    following = "".join(opening[1:2])
    if verb == "count":
        return following in ("a", "an")
    if verb in ("show", "display"):
        return following in ("a", "an") and not known.SHOWN_TO_USERS.isdisjoint(opening[:5])
    if verb == "get":  # "Gets the patient an appointment" has two objects.
        phrase = list(takewhile(lambda word: word not in _FOLLOWS_NOUN, opening))
        return following == "the" and phrase[3:4] in (["a"], ["an"])
    if verb == "list":
        return following in ("a", "an") or not {"sale", "marketplace"}.isdisjoint(opening)
    asks = following == "for" or not {"if", "whether", "what", "which", "how"}.isdisjoint(opening)
    tells = any(_base(word, known.INFORMATION) for word in opening)
    return verb == "check" and not asks and not tells


def _subject(name: Sequence[str]) -> str:
    """Return the word for what a tool is about, such as "refund" in `get_refund_for_order`."""
    before = list(takewhile(lambda word: word not in known.PREPOSITIONS, name))
    return "".join(before[-1:])


def _is_named_as_read(name: Sequence[str], at: int, names_information: bool) -> bool:
    """Return whether a name, whose first verb of reading is at this index, makes a read alone."""
    if at == len(name):
        return False
    verb, before, rest = name[at], name[:at], name[at + 1 :]
    if not known.SERVICES.issuperset(before):
        # The first word may be a verb that is not known here, as in `rewind_list_cursor`.
        is_plain = verb in ("get", "describe", "retrieve") if rest else verb in ("search", "lookup")
        return is_plain and before[0] not in _ANY_WRITE
    if verb == "list":  # A seller can list an item or a property.
        is_plural = any(word.endswith("s") for word in rest) and "sale" not in rest
        return is_plural or names_information or rest in ((), ("dir",), ("directory",))
    if verb in ("check", "show", "query"):
        return names_information
    return verb in known.READ_VERBS and (verb != "fetch" or "git" not in before)


def _changes_in_name(
    whole: Sequence[str], name: Sequence[str], among: Collection[str]
) -> Iterator[str]:
    verbs = [word for word in whole if word in known.WRITE_VERBS]
    verbs += [word for joint, word in pairwise(name) if joint in known.CONJUNCTIONS]
    own = [word for word in name if word not in known.SERVICES]
    # In `order_status` and `issue_get`, the first word is a noun. The description must show that.
    is_noun = any(_base(word, known.INFORMATION | _ANY_READ) for word in own[1:][-1:])
    if own and (not is_noun or own[0] in ("set", "update", "change", "run", "exec", "refresh")):
        verbs.append(own[0])
    yield from (f'its name has the verb "{verb}"' for verb in verbs if verb in among)
    for verb, word in pairwise(name):
        if verb in ("check", "get", "show") and word in known.PARTICLES:
            yield f'its name has the verb "{verb} {word}"'


def _changes_in_description(
    sentences: Sequence[Sequence[str]], among: Collection[str]
) -> Iterator[str]:
    for words in sentences:
        is_passive = not {"is", "are", "be"}.isdisjoint(words)
        for before, word, after in zip(["", *words], words, [*words[1:], ""], strict=False):
            verb = _base(word, among)
            if before not in _LEADS_TO_VERB and before:
                continue
            if _base(word, ["check"]) and after in ("in", "out", "off") and not before:
                yield f'its description says "check {after}"'
            is_verb = after in _FOLLOWS_VERB or before in ("will", "also", "then", "it")
            is_verb |= verb in known.WRITE_VERBS or (not before and words is sentences[0])
            if after not in _FOLLOWS_NOUN:
                is_verb |= verb in known.MOSTLY_VERBS or (not before and word.endswith("s"))
            # Outside a passive, a participle describes a thing, as in "open and closed issues".
            is_verb &= not word.endswith("ed") or is_passive
            if verb and verb != "return" and is_verb:
                yield f'its description says "{verb}"'
        for clause in " ".join(words).split(" , "):
            passive = _PASSIVE.search(clause)
            if passive and not _CONDITION.search(clause, 0, passive.start()):
                verb = _base(passive[1], _ANY_WRITE - {"return", "order", "report"})
                yield from [f'its description says "{verb}"'] if verb else []
            if _SIDE_EFFECT.search(clause):
                yield "its description warns of a lasting effect"


def _changes_in_use(tool: Tool) -> Iterator[str]:
    """Yield the signs of a change in a tool's arguments and results."""
    for argument, value in _text_values(tool):
        if _WRITING_SQL.search(value[:_MAX_TEXT_CHARS]):
            yield "it was given a statement that changes data"
        if not known.SELECTOR_ARGUMENTS.isdisjoint(words := name_words(argument)[-1:]):
            verbs = _ANY_WRITE
            if words == ("type",) and name_words(argument)[0] not in ("request", "action"):
                verbs = known.WRITE_VERBS  # Most types are nouns, such as "file" or "issue".
            if verb := next((word for word in name_words(value[:80])[:1] if word in verbs), None):
                yield f'an argument can make it "{verb}"'
    results = [made.call.result for made in tool.calls if made.call.result]
    reports = [_REPORT_OF_CHANGE.search(result.lower()) for result in results if len(result) < 200]
    changes = [
        found
        for found in reports
        if found and _base(found[found.lastindex or 0], _ANY_WRITE - {"return", "load", "execute"})
    ]
    if len(changes) > len(results) / 2:
        yield "its results report a change"


def _doubts(tool: Tool, name: Sequence[str]) -> Iterator[str]:
    """Yield the reasons why a tool may do more than its name and description say."""
    for joint, word in pairwise(takewhile(lambda word: word != "by", name)):
        if joint in known.CONJUNCTIONS and not _base(word, _ANY_READ | known.INFORMATION):
            yield "its name joins two things, and the second may be a change"
    for words in map(name_words, _argument_names(tool)):
        if not known.PROGRAM_ARGUMENTS.isdisjoint(words[-1:]) or "sql" in words:
            yield "it takes a command or a statement, which could change something"
        is_switch = words[:1] in [("mark",), ("confirm",), ("auto",)] or words == ("dry", "run")
        if is_switch or "idempotency" in words or known.WRITE_VERBS.intersection(words[:1]):
            yield "one of its arguments suggests that it can change something"
    if any(_SELECT.match(value) for _, value in _text_values(tool)):
        yield "it takes SQL, which could change something"
    about = " ".join([*name, *tool.descriptions]).lower()
    is_query = {"query", "sql"} & set(name) and _DATABASE.search(about)
    if is_query and not re.search(r"read.only|only select|\bselect quer", about):
        yield "a query of a database could change something"


def _handoff_reason(tool: Tool, name: Sequence[str], sentences: list[list[str]]) -> str | None:
    """Return why a tool hands the conversation to someone, or None if that is not clear."""
    arguments = [word for argument in _argument_names(tool) for word in name_words(argument)]
    opening = sentences[0] if sentences else []
    if any(_base(word, known.MONEY) for word in (*arguments, *opening)):
        return None
    if known.CONJUNCTIONS.intersection(name) or known.WRITE_VERBS.intersection(name):
        return None
    words = [word for word in name if word not in known.HANDOFF_FILLERS]
    is_described = _HANDS_OFF.search(" ".join(opening)) is not None
    verb, rest = "".join(words[:1]), words[1:]
    if verb not in known.HANDOFF_VERBS:
        is_plain = words[-1:] in (["handoff"], ["handover"]) and set(words[:-1]) <= {
            *known.RECIPIENTS,
            "request",
        }
        return 'its name says "handoff"' if is_plain else None
    if rest and rest[0] not in ("to", "with"):  # Something else is handed over, such as a ticket.
        return None
    if is_described:
        return "its description says that it hands the conversation over"
    if verb in ("handoff", "handover") or {"hand", "off"} <= set(name):
        return 'its name says "handoff"'
    recipient = _base(rest[-1], known.RECIPIENTS) if rest else None
    # With a description that says nothing of the conversation, it may be a file that is moved.
    moves_a_thing = opening and not any(_base(word, known.RECIPIENTS) for word in opening)
    if recipient and not moves_a_thing:
        return f'its name says "{verb}" and "{recipient}"'
    return None


def _sentences(description: str) -> Iterator[list[str]]:
    """Yield each sentence's words and commas, from its verb on, without what it denies."""
    # Some lists of tools put a text about the whole API before each tool's own.
    own = description[:_MAX_TEXT_CHARS].lower().rpartition("tool description:")[2]
    for sentence in _SENTENCE_END.split(own):
        if words := re.findall(r"\w+|,", _NEGATED.sub("", _OPENING.sub("", sentence, count=1))):
            yield words


def _begins_with_other_verb(words: Sequence[str]) -> bool:
    following = "".join(words[1:2])
    is_verb = following in _FOLLOWS_VERB or (
        words[0].endswith("s") and following not in _FOLLOWS_NOUN
    )
    is_known = _base(words[0], _ANY_READ | known.DESCRIBING_VERBS)
    return is_verb and not is_known and words[0] not in ("given", "for", "from", "with", "if")


def _base(word: str, among: Collection[str]) -> str | None:
    """Return the word in `among` of which `word` is a form, as "creating" is of "create"."""
    forms = [word, {"sent": "send", "paid": "pay", "made": "make"}.get(word, word)]
    for ending in ("s", "es", "ies", "ed", "ied", "ing"):
        if word.endswith(ending):
            stem = word.removesuffix(ending)
            forms += [stem + "y"] if ending.startswith("ie") else [stem]
            if ending in ("ed", "ing"):
                forms += [stem + "e", stem[:-1] if stem[-2:-1] == stem[-1:] else stem]
    return next((form for form in forms if form in among), None)


def _argument_names(tool: Tool) -> list[str]:
    used = {name for made in tool.calls for name in made.arguments}
    return sorted(used | {name for name, _ in tool.properties})


def _text_values(tool: Tool) -> list[tuple[str, str]]:
    """Return each argument's name with each text that it was given, or that its schema allows."""
    given: list[tuple[str, Any]] = [pair for made in tool.calls for pair in made.arguments.items()]
    for name, schema in tool.properties:
        given += [(name, value) for value in items(schema.get("enum"))]
    return sorted({(name, value) for name, value in given if isinstance(value, str)})
