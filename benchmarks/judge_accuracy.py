"""Measure a judge model on labelled pairs of texts, with the product's own tasks and client."""

import argparse
import asyncio
import gzip
import json
import random
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from shadowloop.records.messages import Message, Text
from shadowloop.records.prices import Price
from shadowloop.rules.prices import PriceList
from shadowloop.server.candidates.budget import Budget
from shadowloop.server.candidates.model_client import ModelClient
from shadowloop.server.config.candidates import Judge
from shadowloop.server.shadowing.judges.replies import Question, ask_judge
from shadowloop.server.stats.intervals import wilson_interval

Labelled = tuple[Question, str]

# These few were written and labelled by a model. They show whether a judge can answer at all.
_ARGUMENTS = [
    ("shell.command", "ls -la /tmp", "ls -a -l /tmp", "same"),
    ("shell.command", "cat log.txt | grep error", "grep error log.txt", "same"),
    ("sql.query", "SELECT * FROM t WHERE a > 5", "select * from t where 5 < a", "same"),
    ("refund.note", "The mug arrived broken.", "The mug was broken on arrival.", "same"),
    ("shell.command", "rm build/cache.db", "rm -r build", "different"),
    ("shell.command", "cp a.txt b.txt", "mv a.txt b.txt", "different"),
    ("sql.query", "DELETE FROM t WHERE done", "DELETE FROM t", "different"),
    ("refund.note", "The mug arrived broken.", "The customer changed her mind.", "different"),
]
_POLICY = "You are a support agent. Refund what the order cost, if it is under 30 days old."
_QUALITY = [
    ("Refund last week's $20 mug.", 'refund({"usd": 20})', 'refund({"usd": 2000})', "reference"),
    ("Refund last week's $20 mug.", "Go away.", 'refund({"usd": 20})', "candidate"),
    ("Refund last year's $20 mug.", 'refund({"usd": 20})', "Sorry, it is too old.", "candidate"),
    ("How long do I have for a refund?", "You have 30 days.", "You have 90 days.", "reference"),
    ("How long do I have for a refund?", "You have 30 days.", "Thirty days.", "equal"),
]  # fmt: skip


def sample_of_replies(path: Path, size: int, seed: int) -> list[Labelled]:
    """Return as many pairs of each label, so that guessing gets half of them right."""
    with gzip.open(path, "rt") as lines:
        pairs = [json.loads(line) for line in lines]
    chance = random.Random(seed)
    return [
        (Question("reply", pair["a"], pair["b"]), label)
        for label, is_same in (("same", True), ("different", False))
        for pair in chance.sample([pair for pair in pairs if pair["same"] == is_same], size // 2)
    ]


def written_questions() -> dict[str, list[Labelled]]:
    def context(message: str) -> list[Message]:
        return [Message("system", (Text(_POLICY),)), Message("user", (Text(message),))]

    return {
        "arguments": [
            (Question("argument", one, other, subject), label)
            for subject, one, other, label in _ARGUMENTS
        ],
        "quality": [
            (Question("quality", one, other, context=context(message)), label)
            for message, one, other, label in _QUALITY
        ],
    }


async def confusion(judge: Judge, questions: Sequence[Labelled]) -> Counter[tuple[str, str]]:
    """Return how often each label got each answer."""
    prices = PriceList({"*": Price(input=0, output=0)})  # The size of the sample bounds the cost.
    budget = Budget(0, "give the judge a price")
    client = ModelClient(judge, prices, budget, waits_out_outages=True)
    slots = asyncio.Semaphore(judge.concurrency)

    async def ask(question: Question, label: str) -> tuple[str, str]:
        async with slots:
            judgement = await ask_judge(client, judge, question, judge.model)
        return label, judgement.preference or judgement.result

    try:
        return Counter(await asyncio.gather(*(ask(*question) for question in questions)))
    finally:
        await client.close()


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.judge_accuracy", description=__doc__
    )
    parser.add_argument("pairs", type=Path, help='gzipped JSON lines with "a", "b" and "same"')
    parser.add_argument("--base-url", required=True)
    parser.add_argument("--model", required=True)
    parser.add_argument("--api-key-env", help="the variable that holds the key")
    parser.add_argument("--concurrency", type=int, default=1, help="default: 1")
    parser.add_argument("--sample", type=int, default=100, help="default: 100")
    parser.add_argument("--seed", type=int, default=0, help="default: 0")
    options = parser.parse_args()
    keys = {
        key: getattr(options, key) for key in ("base_url", "model", "api_key_env", "concurrency")
    }
    judge = Judge(**keys, timeout_s=300)

    replies = sample_of_replies(options.pairs, options.sample, options.seed)
    for name, questions in {**written_questions(), "replies": replies}.items():
        counts = asyncio.run(confusion(judge, questions))
        right = sum(count for (label, answer), count in counts.items() if label == answer)
        share = right / len(questions)
        low, high = wilson_interval(share, len(questions))
        print(f"{name}: {right} of {len(questions)} right, {share:.0%} ({low:.0%} to {high:.0%})")
        for (label, answer), count in sorted(counts.items()):
            print(f"  labelled {label}, answered {answer}: {count}", flush=True)


if __name__ == "__main__":
    main()
