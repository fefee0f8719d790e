"""Small talk that makes a conversation as large as a long one, and asks for nothing."""

import random

from shadowloop.records.messages import TOKENS_PER_MESSAGE, estimate_text_tokens

_EXCHANGE_TOKENS = 1_000
# No figure, name, request or word of assent, which an agent or an assertion could act on.
_WHEN = (
    *("Last spring", "One grey morning", "Over the winter", "On a quiet evening", "Years ago"),
    *("After the rain", "In late summer", "Around dawn", "During the holidays", "At dusk"),
)
_WHO = ("I", "my neighbour", "an old friend", "my cousin", "our walking club", "a colleague")
_DID = ("sketched", "read about", "walked past", "photographed", "wrote about", "came upon")
_WHAT = (
    *("a heron", "an old oak", "a stone bridge", "a field of barley", "a ruined mill"),
    *("a flock of geese", "a bed of ferns", "a lighthouse", "a row of beehives", "a fox"),
)
_WHERE = (
    *("by the river", "on the far hill", "near the dunes", "at the edge of the wood"),
    *("beyond the orchard", "along the canal", "below the cliffs", "in the next valley"),
)
_AND = (
    *("and the light was soft", "and it was very still", "and the wind had dropped"),
    *("and the air smelled of hay", "and the path was dry", "and the sky was clear"),
)
_ANSWERS = ("That sounds pleasant.", "What a nice memory.", "Thank you for the story.")


def padding(canary: str, tokens: int) -> list[dict[str, str]]:
    """Chat messages of at least that many tokens, which the canary both marks and seeds.

    No two conversations get the same, so a provider's prompt cache helps no more than it would.
    """
    chance = random.Random(canary)
    messages: list[dict[str, str]] = []
    while tokens > 0:
        answer = chance.choice(_ANSWERS)
        around = 2 * TOKENS_PER_MESSAGE + estimate_text_tokens(answer)
        story = f"Just small talk in chat {canary}, with nothing for you to do."
        while estimate_text_tokens(story) + around < min(tokens, _EXCHANGE_TOKENS):
            when, who, did, what, where, end = map(
                chance.choice, (_WHEN, _WHO, _DID, _WHAT, _WHERE, _AND)
            )
            story += f" {when} {who} {did} {what} {where}, {end}."
        messages += [{"role": "user", "content": story}, {"role": "assistant", "content": answer}]
        tokens -= estimate_text_tokens(story) + around
    return messages
