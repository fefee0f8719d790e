"""Split a text into words, and tell its language."""

import re
import unicodedata
from collections import Counter
from functools import lru_cache

# Words that carry grammar and no subject matter. They also tell the languages apart.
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
_ENDING = re.compile(r"(?<=...)(?:ing|ed|es|e|(?<!s)s)$")
_SAMPLE_CHARS = 2000


def words_in(text: str) -> list[str]:
    """Return the words of `text` in lower case, with "not" in place of each "n't"."""
    return _WORD.findall(_CONTRACTION.sub(lambda m: " not" if "t" in m[0] else "", text.lower()))


@lru_cache(maxsize=4096)
def stem(word: str) -> str:
    """Return an English word without its ending, so that "shipped" and "ships" are equal."""
    word = _ENDING.sub("", word)
    return word[:-1] if len(word) > 3 and word[-1] == word[-2] else word


def is_function_word(word: str) -> bool:
    return word in _FUNCTION_WORDS["en"]


def content_words(text: str) -> list[str]:
    """Return the stems of the words that carry the subject matter of `text`, in order."""
    return [stem(word) for word in words_in(text) if not is_function_word(word)]


def is_other_language(one: str, other: str) -> bool:
    """Return whether two texts are clearly in different scripts or languages."""
    one, other = one[:_SAMPLE_CHARS], other[:_SAMPLE_CHARS]
    scripts = _scripts(one), _scripts(other)
    if all(scripts) and scripts[0].isdisjoint(scripts[1]):
        return True
    languages = _languages(one), _languages(other)
    return all(languages) and languages[0].isdisjoint(languages[1])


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
    words = set(words_in(text))
    hits = {language: len(words & known) for language, known in _FUNCTION_WORDS.items()}
    most = max(hits.values())
    if most >= 2:
        return {language for language, count in hits.items() if count > most / 2}
    if not hits["en"] and sum(word.islower() and not word.isascii() for word in text.split()) > 1:
        return set(hits) - {"en"}
    return set()
