import json
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shadowloop.rules.comparison.prose import TextComparison, is_refusal
from shadowloop.server.comparison.decisions import compare_texts, normalize_text

REFUNDED = "Your order #W1234 has been refunded. You will get $20 within 5 business days."


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("Done.", "done"),
        ("It's **shipped**.\n\nThank  you!", "It\u2019s shipped. Thank you."),
        ("caf\u00e9", "cafe\u0301"),
        ("", " \n"),
        ('{"a": 5.0, "b": [1]}', '{"b":[1],"a":5}'),
        ('{"note": "It is  on its way."}', '{"note": "It is on its way"}'),
    ],
)
def test_texts_that_differ_only_in_presentation_are_the_same(one, other):
    assert compare_texts(one, other) == TextComparison(False)


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("I refunded $20.", "I refunded $20.00."),
        ("I refunded $20.", "I refunded 20 dollars."),
        ("I refunded $20.", "I refunded twenty."),
        ("I refunded $20.", "I refunded USD 20."),
        ("I refunded $20.", "Your balance changes by -$20."),
        ("It costs $0.50.", "It costs 50 cents."),
        ("It costs $1,250.", "It costs one thousand two hundred and fifty dollars."),
        ("It costs €1,250.50.", "It costs 1.250,50 €."),
        ("It costs €1,250.", "It costs 1.250 €."),
        ("Sales were $1.5M.", "Sales were 1,500,000 dollars."),
        ("It costs $19.99.", "It costs about $20."),
        ("Sales were $1,234,567.", "Sales were $1.2 million."),
        ("It takes 2 weeks.", "It takes 14 days."),
        ("It takes 24 hours.", "It takes one day."),
        ("It takes 1 year.", "It takes 365 days."),
        ("It takes 90 minutes.", "It takes 1 hour 30 minutes."),
        ("It takes 5-7 business days.", "It takes five to seven business days."),
        ("It takes 5\u20137 days.", "It takes up to 7 days."),
        ("The parcel weighs 2 kg.", "The parcel weighs 2000 g."),
        ("The parcel weighs 2kg.", "The parcel weighs 4.4lb."),
        ("It arrives on 2024-05-03.", "It arrives on May 3rd, 2024."),
        ("It arrives on 05/03/2024.", "It arrives on 3 May."),
        ("It arrives on 5/3.", "It arrives on May 3."),
        ("It arrives on Friday.", "It arrives on the 3rd of May."),
        ("It leaves at 15:00.", "It leaves at 3 p.m."),
        ("It leaves at 2024-05-03T15:00:00.", "It leaves at 3:00 PM on May 3."),
        ("Call 555-123-4567.", "Call (555) 123-4567."),
        ("Call +1 555 123 4567.", "Call 5551234567."),
        ("Order #W1234 is late.", "Order w1234 is late."),
        ("Order ORD-1234 is late.", "Order 1234 is late."),
        ("See https://example.com/help.", "See [help](https://www.example.com/help/)."),
        ("1. Open the app\n2. Tap Pay", "Step 3: open the app. Step 4: tap Pay."),
        ("First, open the app.", "Second, open the app."),
        ("Returns are free [1].", "Returns are free [2]."),
        ("I refunded $20.", "I refunded $20 of your $100 order."),
        ("I refunded $20. Shipping was $5.", "I refunded $20. The order came to $100."),
        ("I refunded $20 for 2 items.", "I refunded $20, due in 5 days."),
        ("I refunded the order.", "No problem! I refunded the order. Don't hesitate to ask."),
        ("It has been refunded.", "It has been refunded. If it is not refunded by May, call."),
        ("I can't cancel the order.", "It is impossible to cancel the order."),
        ("I can't cancel the order.", "To cancel the order, call us."),
        ("I can't reset the password.", "You can reset the password yourself."),
        ("I couldn't find the order.", "I need your e-mail address to find the order."),
        ("The item is not available.", "The item is unavailable."),
        ("It has not shipped yet.", "It will ship soon."),
        ("You can't return it after 30 days.", "You can return it within 30 days."),
        ("There is no price difference.", "Price difference: $0.00"),
        ("Order ID: #W1234", "Item ID: 8551474201"),
        ("There is no change fee.", "The change fee is waived."),
        ("Sorry, I cannot help with that.", "Unfortunately that is outside what I do."),
        ("You fly to New York today.", "You fly to NYC today."),
        ("Here are the Order Details.", "Here are the Purchase Facts."),
        ("Your order of Café Crème is on its way.", "Café Crème: shipped."),
        ("The password is aBc.", "The password is abc."),
        (REFUNDED, "Go away, idiot."),
        (REFUNDED, "Blorp zang fizzle wump."),
        ('{"a": 1}', '```json\n{"a": 1}\n```'),
        ('{"tags": ["a", "b"]}', '{"tags": ["b", "a"]}'),
        ('{"a": 1, "b": null}', '{"a": 1}'),
        ('{"answer": "We have refunded the order."}', '{"answer": "The refund is on its way."}'),
    ],
)
def test_without_firm_grounds_two_texts_are_unknown(one, other):
    assert compare_texts(one, other) == compare_texts(other, one) == TextComparison(None)


@pytest.mark.parametrize(
    ("reference", "candidate", "reason", "direction"),
    [
        (REFUNDED, REFUNDED.replace("$20", "$200"), "number", 1),
        (REFUNDED, "We sent back two dollars.", "number", -1),
        (REFUNDED, REFUNDED.replace("$20", "€20"), "number", 0),
        (REFUNDED, REFUNDED.replace("5 business days", "5 weeks"), "number", 1),
        ("Pay $20 now and $50 later.", "Pay $30 now and $40 later.", "number", 0),
        ("It is $20, or $200 for ten.", "It is $200, or $2,000 for ten.", "number", 1),
        ("Order 20 costs $20.", "Order 20 costs $200.", "number", 1),
        ("I refunded 20.", "I refunded 200.", "number", 1),
        ("42", "41", "number", -1),
        ("Your balance is $20.", "Your balance is about $200.", "number", 1),
        ("退款20元已经到账", "退款200元已经到账", "number", 1),
        (REFUNDED, REFUNDED.replace("W1234", "W1235"), "id", 0),
        ("Order A-17 is late.", "Order B-17 is late.", "id", 0),
        ("Your booking code is ZFA04Y.", "Your booking code is HKEG34.", "id", 0),
        ("Write to a@example.com.", "Write to b@example.com.", "id", 0),
        ("The capital is Paris.", "The capital is Lyon.", "id", 0),
        ("It arrives on May 3.", "It arrives on 2024-05-04.", "date", 0),
        ("It arrives on Monday.", "It arrives on Tuesday.", "date", 0),
        ("It leaves at 3 am.", "It leaves at 15:00.", "date", 0),
        (REFUNDED, REFUNDED.replace("has been", "has not been"), "negation", 0),
        ("I refunded your order.", "Sadly, your order wasn't refunded.", "negation", 0),
        ("You can return it.", "You cannot return it.", "negation", 0),
        ("Yes, we do.", "No, sorry.", "negation", 0),
        ("The item is available.", "The item is unavailable.", "negation", 0),
        ("Your claim was approved.", "Your claim has been denied.", "negation", 0),
        (REFUNDED, "Sorry, I cannot help", "refusal", 0),
        ("I couldn't ship it, so I refunded $20.", "Sorry, I cannot help", "refusal", 0),
        (REFUNDED, " ", "empty", 0),
        (REFUNDED, "Su pedido #W1234 ha sido reembolsado.", "language", 0),
        (REFUNDED, "Ihre Bestellung wurde erstattet.", "language", 0),
        (REFUNDED, "Votre commande a été remboursée.", "language", 0),
        (REFUNDED, "Twoje zamówienie zostało zwrócone.", "language", 0),
        (REFUNDED, "Ваш заказ #W1234 возвращён.", "language", 0),
        (REFUNDED, "您的订单 #W1234 已退款。", "language", 0),
        (REFUNDED, '{"refunded": 20}', "format", 0),
        ('{"refund": {"amount": 20}}', '{"refund": {"amount": 200}}', "field", 1),
        ('{"intent": "refund"}', '{"intent": "cancel"}', "field", 0),
        ('{"a": 1, "text": "It is done."}', '{"a": 1}', "field", 0),
        ('{"text": "I refunded $20."}', '{"text": "We have refunded $2."}', "field", -1),
    ],
)
def test_firm_grounds_are_named(reference, candidate, reason, direction):
    assert compare_texts(reference, candidate) == TextComparison(True, reason, direction)
    assert compare_texts(candidate, reference) == TextComparison(True, reason, -direction)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Sorry, I cannot help", True),
        ("I\u2019m sorry, but I can\u2019t assist with that.", True),
        ("I am unable to help with this request. Please contact support.", True),
        ("I must respectfully decline.", True),
        ("That's not something I can help with.", True),
        ("I can't help with taxes, but I have refunded your order.", False),
        ("I refunded your order. I can't help with the invoice.", False),
        ("I can't cancel an order that has shipped.", False),
        ("If I can't help, a colleague will.", False),
        ("How can I help?", False),
        ("", False),
    ],
)
def test_a_refusal_is_a_reply_that_only_declines(text, expected):
    assert is_refusal(text) is expected


PIECES = st.sampled_from(
    [
        *REFUNDED.split(),
        *["not", "no", "$200", "1.234,5", "May", "3rd", "2024-13-45", "9:99", "pm", "twenty"],
        *[
            "hundred",
            "\n",
            "-",
            "Paris",
            "Lyon",
            "denied",
            "approved",
            "{",
            "²",
            "٣",
            "İ",
            "\u017f",
        ],
    ]
)
VALUES = st.recursive(
    st.none() | st.booleans() | st.floats() | PIECES,
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["a", "note"]), inner)
    ),
    max_leaves=5,
)
TEXTS = st.lists(PIECES, max_size=10).map(" ".join) | st.text() | VALUES.map(json.dumps)


@settings(derandomize=True, max_examples=300, deadline=None)
@given(TEXTS, TEXTS)
def test_the_comparison_mirrors_and_is_same_only_for_equal_normal_forms(one, other):
    found = compare_texts(one, other)
    assert compare_texts(other, one) == TextComparison(
        found.differs, found.reason, -found.direction
    )
    assert (found.differs is False) == (normalize_text(one) == normalize_text(other))
    assert (found.reason is not None) == (found.differs is True)


@settings(derandomize=True, deadline=None)
@given(st.integers(1, 10**8))
def test_an_amount_conflicts_with_ten_times_itself_and_not_with_another_spelling(cents):
    reference = f"I refunded ${cents / 100:,.2f}."
    assert compare_texts(reference, f"I refunded {cents / 100} dollars.").differs is None
    assert compare_texts(reference, f"I refunded ${cents / 10:.2f}.").direction == 1


@pytest.mark.parametrize("size", [19_000, 500_000])
@pytest.mark.parametrize(
    "piece", ["1", "a", "a-", "1,", "1 ", "not a ", "**a ", "[", "a Bc ", "un"]
)
def test_repetitive_texts_take_little_time(piece, size):
    text = piece * (size // len(piece))
    started = time.process_time()
    assert compare_texts(text + " x", text + " y").differs is None
    assert time.process_time() - started < 3


def test_a_changed_amount_is_found_in_a_huge_text():
    filler = "This is one of the terms. " * 10_000
    assert compare_texts(filler + "Pay $20.", filler + "Pay $200.").reason == "number"
