"""None of these conversations is like the public runs."""

import json
import re
from datetime import date

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shadowloop.records.privacy import Privacy
from shadowloop.rules.masking.discovery import pooled
from shadowloop.rules.masking.masker import Masker
from shadowloop.server.facts.suites import SuiteCase
from shadowloop.server.replay.suite.anonymising import Anonymiser, discover
from shadowloop.server.replay.suite.stand_ins import StandIns
from tests.support.examples import example_count


def case(user="Hi.", result="ok", arguments=None, asked=""):
    call = {"tool": "look_up", "arguments": arguments or {}, "result": result, "effect": "read"}
    turn = {"user": user, "steps": [{"calls": [call]}]}
    return SuiteCase.model_validate({"id": "c", "greeting": asked, "turns": [turn]})


def anonymised(first, *others, key="key", named=frozenset()):
    found = [discover([trial], named) for trial in (first, *others)]
    masker = Masker(Privacy(cards=False), key)
    return Anonymiser(found[0], pooled(found), StandIns(key), masker, named).case(first)


def parts(changed):
    [call] = changed.calls
    return changed.turns[0].user, call.arguments, call.result


@pytest.mark.parametrize(
    ("said", "gone"),
    [
        ("My name is Oksana Petrenko, and I need help.", "Oksana Petrenko"),
        ("hi, my name is tunde bakare and i am locked out", "tunde bakare"),
        ("Please tell Dr. Müller-Lüdenscheidt.", "Müller Lüdenscheidt"),
        ("Write to k.oduya+shop@mail.co.ke today", "oduya mail.co"),
        ("Ring +44 20 7946 0958 after six", "0958"),
        ("I moved to 1180 Alder Creek Road, Apt 12B, Salem, OR 97301.", "1180 Alder 12B 97301"),
        ("Bitte an Lindenstraße 14 schicken", "Linden"),
        ("The post code is EC1A 1BB", "EC1A"),
        ("I was born on 3 March 1979.", "March"),
        ("My PIN is either 4821 or 4812.", "4821 4812"),
        ("My mother's maiden name is Haldane.", "Haldane"),
        ("Use GB29 NWBK 6016 1331 9268 19 or 4111 1111 1111 1111", "NWBK 9268 1111"),
        ("The key is sk-" + "a1B2" * 8, "a1B2"),
    ],
)
def test_personal_values_in_prose_are_replaced(said, gone):
    text = parts(anonymised(case(said)))[0]
    assert [word for word in gone.split() if word in text] == []


@pytest.mark.parametrize(
    "result",
    [
        '{"patient": {"givenName": "Ingrid", "familyName": "Solheim"}}',
        '{"name": "Ingrid Solheim", "email": "x@y.no"}',
        '{"name": {"first": "Ingrid", "last": "Solheim"}}',
        json.dumps({"body": json.dumps({"FullName": "INGRID SOLHEIM"})}),
        "{'first_name': 'Ingrid', 'last_name': 'Solheim', 'active': True}",
        "<guest><surname>Solheim</surname><forename>Ingrid</forename></guest>",
        "Customer: Ingrid Solheim\nPlan: gold",
        '{"first_name": "Ingrid", "last_name": "Solheim", "orders": [1, ',
    ],
)
def test_a_name_in_a_result_is_replaced_wherever_it_stands(result):
    changed = anonymised(case("ingrid here, see SolheimInvoice.pdf", result, {"q": "solheim_i"}))
    assert not re.search("(?i)ingrid|solheim", changed.model_dump_json())


def test_what_is_not_personal_stays_as_it_was_written():
    said = "Will you send order #W4471 by May 5 for $1200.50? I wrote to support@shop.com."
    result = '{"name":"Desk Lamp",  "price":1200.50, "first_name":"Will", "city":"Oslo"}'

    user, _, changed = parts(anonymised(case(said, result)))

    assert user == said
    assert changed == result.replace("Will", json.loads(changed)["first_name"]) != result


def test_a_value_has_one_stand_in_in_every_spelling():
    record = {"last_name": "Núñez", "dob": "1988-07-23", "phone": "+1-415-555-0134", "zip": 94110}
    said = "NUNEZ, July 23, 1988, (415) 555-0134, 94110"

    user, arguments, result = parts(anonymised(case(said, record, {"user_id": "ana_nunez_7"})))

    new = json.loads(result)
    born = date.fromisoformat(new["dob"])
    assert all(new[key] != record[key] and type(new[key]) is type(record[key]) for key in record)
    assert user == (
        f"{new['last_name'].upper()}, {born:%B} {born.day}, 1988, "
        f"(415) {new['phone'][-8:]}, {new['zip']}"
    )
    assert re.fullmatch(f"[a-z]+_{new['last_name'].lower()}_7", arguments["user_id"])


def test_stand_ins_go_by_the_key_and_not_by_the_other_cases():
    one, other = case("My name is Oksana Petrenko."), case("My name is Tunde Bakare.")
    assert anonymised(one) == anonymised(one, other) != anonymised(one, key="another")


def test_a_name_from_another_case_is_replaced_unless_a_tool_knows_it_as_something_else():
    others = [case(result={"first_name": name}) for name in ("Priya", "Austin")]
    mine = case("Book Priya a seat to Austin.", {"city": "Austin"})
    assert re.fullmatch(
        r"Book (?!Priya)\w+ a seat to Austin\.", parts(anonymised(mine, *others))[0]
    )


def test_an_answer_is_read_by_its_question():
    assert "Quill" not in parts(anonymised(case("Ada Quill.", asked="And your name?")))[0]
    assert "7402" not in parts(anonymised(case("Try 7402.", asked="What is your PIN?")))[0]
    assert "7402" in parts(anonymised(case("Try 7402.", asked="Which order?")))[0]


def test_a_name_that_is_also_a_word_is_replaced_in_a_name_field():
    changed = anonymised(
        case("Mark the Bold is what they call me.", {"guest_name": "Mark the Bold"})
    )
    user, _, result = parts(changed)
    assert "Mark" not in result
    assert user.startswith(json.loads(result)["guest_name"])


def test_a_field_that_the_user_names_is_replaced_in_its_shape():
    original = case("It is QF-88213.", {"loyaltyNumber": "QF-88213"})
    user, _, result = parts(anonymised(original, named=frozenset({"loyalty number"})))

    assert anonymised(original) == original
    assert re.fullmatch(r"(?!QF)[A-Z]{2}-(?!88213)\d{5}", json.loads(result)["loyaltyNumber"])
    assert user == f"It is {json.loads(result)['loyaltyNumber']}."


def test_no_two_numbers_share_a_stand_in_and_none_keeps_its_own():
    made = {str(number): StandIns("key").digits(str(number)) for number in range(100, 1000)}
    assert sorted(made.values()) == sorted(made)
    assert all(number != stand_in for number, stand_in in made.items())


TEXT = st.text(max_size=20) | st.sampled_from(["Ana Lee", "a@b.co", "12 Elm St", "0", "-", "٣٣٣٣٣"])
KEYS = st.sampled_from(["first_name", "zip", "phone", "dob", "address", "user_id", "note"])
VALUES = st.recursive(
    TEXT | st.integers() | st.booleans() | st.none(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=4),
    max_leaves=8,
)


def shape(value):
    if isinstance(value, dict):
        return [shape(inner) for inner in value.values()]
    return list(map(shape, value)) if isinstance(value, list) else type(value)


@settings(max_examples=example_count(40))
@given(TEXT, st.dictionaries(KEYS, VALUES, min_size=1))
def test_json_keeps_its_shape_and_is_changed_alike_in_arguments_and_results(said, record):
    _, arguments, result = parts(anonymised(case(said, json.dumps(record), record)))
    assert json.loads(result) == arguments
    assert shape(arguments) == shape(record)
