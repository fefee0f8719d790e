"""A quick test of which rules could match a text, so that most text meets none of them."""

import re
import string
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence

_LITERAL_START = re.compile(r"[\w @:%-]*(?![?*{])")
_LETTERS = re.compile(r"[a-z]{2,}")
_ONLY_LETTERS = bytes(byte if chr(byte) in string.ascii_lowercase else 32 for byte in range(256))
_MOST_KNOWN_WORDS = 20_000
_MOST_WORDS_LEARNT_AT_ONCE = 1_000
_LONGEST_WORD = 30


class Hints:
    """Each rule's hints are regular expressions, of which one matches wherever the rule does.

    Running them all on every text would be slow. Most begin with some letters, so a hint runs only
    if those are in a word of the text, and what each word holds is remembered.
    """

    def __init__(self, by_rule: Mapping[Hashable, Sequence[str]]) -> None:
        self.sources = [hint for hints in by_rule.values() for hint in hints]
        self._by_letters: dict[bytes, list[tuple[re.Pattern[str], Hashable]]] = defaultdict(list)
        for rule, hints in by_rule.items():
            for hint in hints:
                start = _LITERAL_START.match(hint)
                letters = _LETTERS.search(start[0]) if start else None
                key = letters[0].encode() if letters else b""
                self._by_letters[key].append((re.compile(hint), rule))
        self._always = self._by_letters.pop(b"", [])
        self._any_letters = re.compile(b"|".join(self._by_letters) or b"$^")
        self._ordinary: set[bytes] = set()
        self._telling: dict[bytes, list[bytes]] = {}

    def rules_for(self, text: str) -> set[Hashable]:
        """Return the rules of which a hint matches the text in lower case."""
        lower = text.lower()
        tests = self._always
        words = set(lower.encode("ascii", "replace").translate(_ONLY_LETTERS).split())
        if words := words - self._ordinary:
            tests = tests + [
                test for key in self._letters_in(words) for test in self._by_letters[key]
            ]
        return {rule for hint, rule in tests if hint.search(lower)}

    def _letters_in(self, words: set[bytes]) -> set[bytes]:
        if len(words) > _MOST_WORDS_LEARNT_AT_ONCE:  # Such as a picture in base64.
            joined = b" ".join(words)
            return {letters for letters in self._by_letters if letters in joined}
        if len(self._ordinary) + len(self._telling) > _MOST_KNOWN_WORDS:
            self._ordinary, self._telling = set(), {}
        present: set[bytes] = set()
        for word in words:
            found = self._telling.get(word)
            if found is None and self._any_letters.search(word):
                found = [letters for letters in self._by_letters if word.find(letters) >= 0]
            if found:
                present.update(found)
            if len(word) > _LONGEST_WORD:
                continue
            if found:
                self._telling[word] = found
            else:
                self._ordinary.add(word)
        return present
