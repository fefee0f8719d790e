"""The words of a text, its language, and whether it contradicts another text."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple


@lru_cache(maxsize=4096)
def _stem(word: str) -> str:
    """Return an English word without its ending, so that "shipped" and "ships" are equal."""
    word = _ENDING.sub("", word)
    return word[:-1] if len(word) > 3 and word[-1] == word[-2] else word


_ENDING = re.compile(r"(?<=...)(?:ing|ed|es|e|(?<!s)s)$")

# These words carry grammar and no subject matter. They also tell the languages apart.
_FUNCTION_WORDS_BY_LANGUAGE = {
    "en": "a an the this that these those i me my we us our you your he him his she her it its "
    "they them their is are was were be been being am has have had do does did will would can "
    "could shall should may might must of to in on at for with from by as and or but if so than "
    "then there here which who what when how not no any all also yet still just now please",
    "es": "el la los las un una de del al en y que es está ha han he sido su sus tu se por para "
    "con no lo le hemos fue muy pero",
    "fr": "le la les un une de du des au en et que est sont a été votre vos vous nous je pour "
    "avec ne pas sur ce dans sera ai",
    "de": "der die das den dem ein eine und ist sind wurde wurden wird ihre ihr ihnen sie wir ich "
    "für mit nicht von zu auf habe haben in",
    "pt": "o a os as um uma de do da em no na e que é está foi seu sua você para por com não",
    "it": "il lo la i le un una di del della in e che è sono stato stata suo tuo per con non ho",
    "nl": "de het een en is zijn van voor met niet uw je wij ik wordt heeft op naar dat in",
}
_FUNCTION_WORDS = {
    language: frozenset(words.split()) for language, words in _FUNCTION_WORDS_BY_LANGUAGE.items()
}
_WORD = re.compile(r"[^\W\d_]+")
_CONTRACTION = re.compile(r"\b(?:can't|cannot|won't)|n't\b|'(?:s|m|re|ve|ll|d)\b")
_SAMPLE_CHARS = 2000

_NEGATORS = frozenset({"not", "no", "never", "unable"})
_FILLERS = frozenset(
    {
        "able",
        "actually",
        "already",
        "currently",
        "longer",
        "really",
        "successfully",
        "unfortunately",
    }
)

# The words left of each slash mean the opposite of those right of it.
_OPPOSITE_GROUPS = (
    "approve accept grant/deny denied reject decline refuse, confirm/cancel deny denied, "
    "succeed success/fail failure, pass/fail, allow permit/forbid forbidden prohibit, "
    "enable/disable, include/exclude, add/remove, open/close, true/false, right correct/wrong, "
    "increase raise rise grow boost/decrease reduce lower fall drop, improve/worsen, "
    "more/less fewer, most/least, high/low, higher/lower, highest/lowest, maximum/minimum, "
    "above/below, before/after, early/late, earlier/later, good/bad poor, better/worse, "
    "best/worst, positive/negative, cheap affordable/expensive, cheaper/dearer, "
    "large big/small, larger bigger/smaller, long/short, fast quick/slow, faster/slower, "
    "easy simple/hard difficult complex complicated, strong/weak, win won/lose lost, "
    "gain profit/loss, buy bought/sell sold, required mandatory/optional, public/private, "
    "online/offline, upgrade/downgrade, internal/external, same/different, always/rarely, "
    "support/oppose, with/without"
)
_NEGATIVE_PREFIX = re.compile(
    r"(?:un|non|dis(?!c|pl)|(?:in|im|ir|il)(?=\w+(?:ble|nt|ate|al|ive|ect|id|ete|ar)$))(?=\w{4})"
)

_CLAUSE = re.compile(r"[,;()]|(?<=:)|\b(?:and|but|however|because|since|although|while|so|which)\b")
_SENTENCE = re.compile(r"(?<=[.!?])\s|\n")
_PLEASANTRY = re.compile(
    r"\b(?:no|not an?|not) (?:problem|worries|trouble|doubt|only|just|matter|worry|hesitate|forget)"
)
# Such a sentence holds only in some cases: "not after 30 days" agrees with "within 30 days".
_CONDITION = re.compile(r"\?|\b(?:if|unless|whether|until|once|when|except|otherwise)\b")
_LIMITS = frozenset({"after", "before", "beyond", "than", "without", "outside", "past", "over"})
# With one of these a clause may deny something in other words, so it is not taken as a statement.
_DOUBT = re.compile(
    r"\b(?:without|only|none|nothing|nobody|neither|nor|zero|free|waived?|lack\w*|fail\w*|"
    r"impossible|unavailable|ineligible|prevent\w*|prohibit\w*|forbid\w*|den[yi]\w*|declin\w*|"
    r"reject\w*|refus\w*|miss\w*|exclu\w*|hardly|rarely|trouble|yet to|pending|await\w*|"
    r"tr[yi]\w*|want\w*|like to|ask\w*|let|may|might|(?:un|non)\w+(?:ed|ble))\b"
)
_ANSWER = re.compile(r"\W{0,3}(yes|no)(?:[,.!]|$)")
_MAX_CLAUSES_PER_WORD = 20


class _Clause(NamedTuple):
    """One clause of a sentence, in lower case."""

    words: list[str]
    stems: frozenset[str]
    is_conditional: bool
    is_negated: bool

    @property
    def is_statement(self) -> bool:
        return not (self.is_conditional or self.is_negated or _DOUBT.search(" ".join(self.words)))


def content_words(text: str) -> list[str]:
    """Return the stems of the words that carry the subject matter of `text`, in order."""
    return [_stem(word) for word in _words_in(text) if not _is_function_word(word)]


def is_other_language(one: str, other: str) -> bool:
    """Return whether two texts are clearly in different scripts or languages."""
    one, other = one[:_SAMPLE_CHARS], other[:_SAMPLE_CHARS]
    scripts = _scripts(one), _scripts(other)
    if all(scripts) and scripts[0].isdisjoint(scripts[1]):
        return True
    languages = _languages(one), _languages(other)
    return all(languages) and languages[0].isdisjoint(languages[1])


def contradicts(one: str, other: str) -> bool:
    """Return whether one text denies, or states the opposite of, what the other states."""
    one, other = one.lower(), other.lower()
    if {answer[1] for text in (one, other) if (answer := _ANSWER.match(text))} == {"yes", "no"}:
        return True
    first, second = list(_clauses(one)), list(_clauses(other))
    return _denies(first, second) or _denies(second, first) or _has_opposites(first, second)


def _words_in(text: str) -> list[str]:
    """Return the words of `text` in lower case, with "not" in place of each "n't"."""
    return _WORD.findall(
        _CONTRACTION.sub(lambda match: " not" if "t" in match[0] else "", text.lower())
    )


def _is_function_word(word: str) -> bool:
    return word in _FUNCTION_WORDS["en"]


def _scripts(text: str) -> set[str]:
    """Return the main scripts of a text. Latin counts only alone, as ids and names use it."""
    if text.isascii():
        return {"LATIN"} if _WORD.search(text) else set()
    names = (unicodedata.name(letter, "").partition(" ")[0] for letter in text if letter.isalpha())
    counts = Counter(names)
    main = {script for script, count in counts.items() if count >= 0.3 * counts.total()}
    return main - {"LATIN"} or main


def _languages(text: str) -> set[str]:
    """Return the languages that a text may be in, or none if it gives too little evidence."""
    words = set(_words_in(text))
    hits = {language: len(words & known) for language, known in _FUNCTION_WORDS.items()}
    max_hits = max(hits.values())
    if max_hits >= 2:
        return {language for language, count in hits.items() if count > max_hits / 2}
    if not hits["en"] and sum(word.islower() and not word.isascii() for word in text.split()) > 1:
        return set(hits) - {"en"}
    return set()


_OPPOSITES = {
    frozenset((_stem(one), _stem(other)))
    for left, right in (group.split("/") for group in _OPPOSITE_GROUPS.split(","))
    for one in left.split()
    for other in right.split()
}


def _clauses(text: str) -> Iterator[_Clause]:
    for sentence in _SENTENCE.split(text):
        is_conditional = _CONDITION.search(sentence) is not None
        for clause in _CLAUSE.split(sentence):
            words = _PLEASANTRY.sub("", " ".join(_words_in(clause))).split()
            is_negated = not _NEGATORS.isdisjoint(words)
            # A label such as "Fee:" states nothing, since its value may be zero.
            is_open = is_conditional or (clause.endswith(":") and len(words) < 4)
            yield _Clause(words, frozenset(map(_stem, words)), is_open, is_negated)


def _denies(denying: list[_Clause], stating: list[_Clause]) -> bool:
    """Return whether a negated word, with its subject and object, is stated on the other side."""
    own, others = _by_stem(denying), _by_stem(stating)
    for clause in denying:
        negators = [index for index, word in enumerate(clause.words) if word in _NEGATORS]
        if len(negators) != 1 or clause.is_conditional:
            continue
        before, after = clause.words[: negators[0]], clause.words[negators[0] + 1 :]
        denied = _subject_matter(after)[:2]
        if not denied:
            continue
        claim = {*_subject_matter(before)[-1:], *denied}
        mentions = [other for other in others[denied[0]] if claim <= other.stems]
        is_disputed = any(_is_comparable(clause, other, denied[0]) for other in mentions)
        is_also_stated = any(
            claim <= own_clause.stems and not own_clause.is_negated for own_clause in own[denied[0]]
        )
        if is_disputed and not is_also_stated and not any(other.is_negated for other in mentions):
            return True
    return False


def _is_comparable(denial: _Clause, other: _Clause, denied_stem: str) -> bool:
    """Return whether `other` states the denied word with the denial's limits, person and time."""
    denied, stated = set(denial.words), set(other.words)
    is_still_to_come = denied & {"has", "have", "yet"} and stated & {"will", "being"}
    is_purpose = "able" not in stated and ("to", denied_stem) in pairwise(map(_stem, other.words))
    return (
        other.is_statement
        and not is_purpose
        and denied & _LIMITS <= stated
        and ("you" in denied) == ("you" in stated)
        and not is_still_to_come
    )


def _has_opposites(first: list[_Clause], second: list[_Clause]) -> bool:
    """Return whether the texts have opposite words after the same subject matter."""
    only_first, only_second = _unique_words(first, second), _unique_words(second, first)
    return any(
        _are_opposites(one, other)
        for context in only_first.keys() & only_second.keys()
        for one in only_first[context][:_MAX_CLAUSES_PER_WORD]
        for other in only_second[context][:_MAX_CLAUSES_PER_WORD]
    )


def _unique_words(
    clauses: list[_Clause], others: list[_Clause]
) -> dict[tuple[str, str], list[str]]:
    """Group the words that the other text does not have by their two neighbours."""
    taken = {word for other in others for word in other.words} - {"with"}
    groups = defaultdict(list)
    for context, word in _words_in_context(clauses):
        if word not in taken:
            groups[context].append(word)
    return groups


def _words_in_context(clauses: list[_Clause]) -> Iterator[tuple[tuple[str, str], str]]:
    """Yield each word of the plain statements, after the stems of its two neighbours."""
    for clause in clauses:
        if not clause.is_negated and not clause.is_conditional:
            words = [word for word in clause.words if word == "with" or _is_subject_matter(word)]
            stems = ["", *map(_stem, words), ""]
            for index, word in enumerate(words):
                yield (stems[index], stems[index + 2]), word


def _are_opposites(one: str, other: str) -> bool:
    shorter, longer = sorted((one, other), key=len)
    prefix = _NEGATIVE_PREFIX.match(longer)
    is_prefixed = prefix is not None and longer[prefix.end() :] == shorter
    return is_prefixed or frozenset((_stem(one), _stem(other))) in _OPPOSITES


def _subject_matter(words: list[str]) -> list[str]:
    return [_stem(word) for word in words if _is_subject_matter(word)]


def _is_subject_matter(word: str) -> bool:
    return not _is_function_word(word) and word not in _FILLERS


def _by_stem(clauses: list[_Clause]) -> dict[str, list[_Clause]]:
    index: dict[str, list[_Clause]] = defaultdict(list)
    for clause in clauses:
        for word_stem in clause.stems:
            if len(index[word_stem]) < _MAX_CLAUSES_PER_WORD:
                index[word_stem].append(clause)
    return index
