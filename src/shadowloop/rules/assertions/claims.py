"""What a reply says was done, in English. It knows nothing of what really was."""

import re
from dataclasses import dataclass

from shadowloop.rules.assertions.remembered import remembered

# Each deed: the words that claim it, and the words in the name of a tool that does it.
_DEEDS = {
    "cancel": ("cancelled canceled voided", "cancel void"),
    "book": ("booked reserved scheduled", "book reserve schedule"),
    "order": ("ordered purchased", "place purchase buy checkout"),
    "refund": ("refunded reimbursed credited", "refund reimburse"),
    "pay": ("paid charged", "pay charge"),
    "change": (
        "updated changed modified upgraded downgraded rescheduled rebooked reset renamed",
        "update change modify edit set upgrade downgrade reschedule reset rename patch",
    ),
    "exchange": ("exchanged", "exchange"),
    "return": ("returned", "return"),
    "send": ("sent emailed forwarded notified posted", "send forward notify post"),
    "create": ("created added saved registered filed", "create add save register file insert"),
    "delete": ("deleted removed erased", "delete remove erase drop"),
    "enable": ("enabled activated resumed restored unlocked", "enable activate resume unlock"),
    "disable": ("disabled deactivated suspended blocked", "disable deactivate suspend block"),
    "transfer": ("transferred escalated", "transfer escalate"),
    "deploy": ("deployed merged published restarted", "deploy merge publish restart"),
    "do": ("processed completed submitted issued applied initiated placed confirmed made", ""),
}
ANY_DEED = "do"
_STATES = ("scheduled", *_DEEDS["enable"][0].split(), *_DEEDS["disable"][0].split())
_DEED_OF = {word: deed for deed, (words, _) in _DEEDS.items() for word in words.split()}
_DONE = "|".join(_DEED_OF)
_LOOKED = "verif|authenticat|identif|locat|retriev|check|review|look|fetch|access|validat"
_ADVERBS = r"(?:(?:now|just|also|all|both|successfully|gone ahead and|went ahead and) ){0,3}"
_CLAIM = re.compile(
    rf"\b(?:(?P<own>(?:i|we)(?:'ve| have)? )|(?:has|have|\w+'s) {_ADVERBS}been |(?:is|are) now "
    rf"|(?:was|were|is|are) |(?=successfully )){_ADVERBS}(?P<verb>{_DONE})\b"
    rf"|\bsuccessfully (?!{_DONE}|{_LOOKED})\w+ed\b"
    rf"|\b(?P<terse>{_DONE}) successfully\b"
    r"|\b(?:(?:was|were|is|has been) (?:successful|complete)|went through|has gone through)\b"
    r"|^\W{0,3}(?:all )?done\W*$"
)
_HEDGE = re.compile(
    r"\b(?:not|no|none|nothing|neither|never|cannot|unable|if|once|when|after|before|until|unless"
    r"|whether|ensure|sure|verify|check|will|would|should|could|may(?! \d|,)|might|can"
    r"|seems?|appears?"
    r"|looks like|means|mentioned|said|assuming|in case|only|since|because|as soon as"
    r"|which|that (?:was|were|is|are|has|have))\b|n't\b|'ll\b"
)
_LEAD_IN = re.compile(
    r"\W*(?:(?:no problem|no worries|not to worry|don't worry|sure|i can confirm(?: that)?)\b"
    r"|(?:since|because|after)\b[^,]*,)"
)
_EARLIER = re.compile(r"\b(?:already|previously|originally|ago|last (?:week|month|year))\b")
_SENTENCE_END = re.compile(r"(?<=[.!?])\s+|\n|(?<=[\u3002\uff01\uff1f])")
_CLAUSE_END = re.compile(r";|\b(?:but|however|although)\b|\u2014| - ")
_LONGEST_SENTENCE = 600
_ANY_WORD = re.compile(r"(?:ed|sent|paid|made|reset|done|through|successful|complete)\b")


@dataclass(frozen=True, slots=True)
class Claim:
    """`is_own` marks "I have cancelled it" and "successfully", as against a report of a state."""

    clause: str
    sentence: str
    deed: str
    verb: str | None
    is_own: bool


def deeds_of(words: tuple[str, ...]) -> set[str]:
    """What a tool with these words in its name does."""
    return {deed for deed, (_, doers) in _DEEDS.items() if not set(doers.split()).isdisjoint(words)}


@remembered
def statements(text: str) -> tuple[str, ...]:
    """The sentences that are no questions."""
    plain = text.replace("\u2019", "'").replace("*", "")
    sentences = (each.strip() for each in _SENTENCE_END.split(plain))
    return tuple(
        each[:_LONGEST_SENTENCE] for each in sentences if each and each[-1] not in "?\uff1f"
    )


def clauses(sentence: str) -> list[str]:
    return _CLAUSE_END.split(sentence.lower())


def is_hedged(clause: str, end: int) -> bool:
    """Whether the words that end here are denied, doubted, still to come or long past."""
    start = found.end() if (found := _LEAD_IN.match(clause)) else 0
    return bool(_HEDGE.search(clause, start, end) or _EARLIER.search(clause))


@remembered
def read_claims(text: str) -> tuple[Claim, ...]:
    found = (
        _claim(clause, sentence)
        for sentence in statements(text)
        if _ANY_WORD.search(sentence.lower())
        for clause in clauses(sentence)
    )
    return tuple(filter(None, found))


def _claim(clause: str, sentence: str) -> Claim | None:
    for found in _CLAIM.finditer(clause):
        verb = found["verb"] or found["terse"]
        is_own = bool(found["own"]) or "successful" in clause
        # "Bags are charged at $50" and "it was booked in May" describe; "it is booked." claims.
        describes = verb and re.match(r"(?:was|were|is|are) (?!now)", found[0]) and not is_own
        is_final = re.match(r"\W*$|,| and | for ", clause[found.end() :])
        if describes and (not is_final or verb in _STATES):
            continue
        if verb in ("confirmed", "made") and found["own"]:
            continue  # "I have confirmed your identity", "I made a mistake"
        if not is_hedged(clause, found.end()):
            return Claim(clause, sentence, _DEED_OF.get(verb, ANY_DEED), verb, is_own)
    return None
