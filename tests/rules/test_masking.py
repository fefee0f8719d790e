import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from shadowloop.records.privacy import Privacy
from shadowloop.rules.masking.masker import Masker

# Put together here, so that no scanner takes this file for a leak.
KEY = "sk-" + "proj-Ab3dEf6hIj9lMn2pQr5tUv8x"
JWT = ".".join(["eyJhbGciOiJIUzI1NiJ9", "eyJzdWIiOiIxMjM0NTYifQ", "c2lnbmF0dXJl"])
PEM = "-----BEGIN RSA " + "PRIVATE KEY-----\nMIIEow+/IBAAK\nCAQEA==\n-----END RSA PRIVATE KEY-----"
EVERYTHING = Privacy(emails=True, phones=True, patterns={"ssn": r"\b\d{3}-\d\d-\d{4}\b"})

MASKED = [
    (f"use {KEY} now", "use [masked:secret] now"),
    ("AKIA" + "IOSFODNN7EXAMPLE", "[masked:secret]"),
    (f"jwt {JWT}.", "jwt [masked:secret]."),
    (f"key:\n{PEM}\nbye", "key:\n[masked:secret]\nbye"),
    ("Authorization: Bearer abcDEF123456789xyz", "Authorization: Bearer [masked:secret]"),
    ("Authorization: Basic dXNlcjpwYXNz", "Authorization: Basic [masked:secret]"),
    ("postgres://app:s3cret@db/shop", "postgres://app:[masked:secret]@db/shop"),
    ("GET /maps?key=abcdefghijklmnop&q=1", "GET /maps?key=[masked:secret]&q=1"),
    ("API key: 9f8e7d6c5b", "API key: [masked:secret]"),
    ("DB_PASSWORD=letmein", "DB_PASSWORD=[masked:secret]"),
    ("My password is hunter2.", "My password is [masked:secret]."),
    ("Error({'api_key': 'plain words'})", "Error({'api_key': '[masked:secret]'})"),
    ("card 4111 1111 1111 1111, cvv: 123", "card [masked:card], cvv: [masked:secret]"),
    ("5555-5555-5555-4444 or 378282246310005.", "[masked:card] or [masked:card]."),
    ("3782 822463 10005", "[masked:card]"),
    ("4111\xa01111\xa01111\xa01111", "[masked:card]"),
    (f"卡号4111111111111111和{KEY}", "卡号[masked:card]和[masked:secret]"),
    (rf"E('a\n4111111111111111\t{KEY}')", r"E('a\n[masked:card]\t[masked:secret]')"),
    (r'400 "{\"password\": \"a b\"}"', r'400 "{\"password\": \"[masked:secret]\"}"'),
    (r"Login(password=b'it\'s me')", "Login(password=b'[masked:secret]')"),
    (f"secret='{KEY} and more'", "secret='[masked:secret]'"),
    ("{'cvv': 123}", "{'cvv': [masked:secret]}"),
    ("{'token': 'abcdefABCDEF12345678'}", "{'token': '[masked:secret]'}"),
    ("SHOP_TOKEN=abcdefABCDEF12345678", "SHOP_TOKEN=[masked:secret]"),
    ("Cookie: sid=abc; auth=def\nHost: a", "Cookie: [masked:secret]\nHost: a"),
    ("AIza" + "Sy1-" * 8 + "abc", "[masked:secret]"),
]
ORDINARY = [
    "The author of this session forgot a password: please reset it. The secret is out.",
    "Order 4111111111111112, part 1234567812345670, IMEI 356938035643809, EAN 4006381333931",
    "at 1735084800000, ratio 0.4111111111111111, risk-assessment-of-the-whole-portfolio",
    '{"author": "Mia", "session": "s1", "max_tokens": 500, "key": "colour", "token": "ETH"}',
    '{"next_page_token": "CiAKGjBpNDd2Nmp2Zml2cXRwYjBpOXA", "idempotency_key": "a1b2c3d4e5f6"}',
    '{"properties": {"password": {"type": "string"}}, "required": ["password", "name"]}',
    "mia@example.com, +1 415 555 0132",
    'f(api_key=os.environ["K"], password=None, secret=self.secret); API_KEY=${K} SECRET=$K',
    'if password=="x": input("Password: ") + hf_hub_download_with_retries_v2("a")',
    "http://localhost:8080?email=mia@example.com NEXT_PAGE_TOKEN=abcdefABCDEF12345678",
    "-----BEGIN " + "PRIVATE KEY----- is how such a file starts",
]


def nested(text, depth, ascii_only=True):
    for _ in range(depth):
        text = json.dumps([{"role": "tool", "content": text}], ensure_ascii=ascii_only)
    return text


@pytest.mark.parametrize(("text", "masked"), MASKED)
@pytest.mark.parametrize("depth", [0, 1, 3])
def test_secrets_and_cards_are_masked_by_default_at_any_depth_of_json(text, masked, depth):
    masker = Masker(Privacy())
    assert masker.text(nested(f"hi\n{text}", depth)) == nested(f"hi\n{masked}", depth)
    assert re.search(masker.hint, nested(text, depth))


@pytest.mark.parametrize("text", ORDINARY)
def test_ordinary_words_and_numbers_are_left_alone(text):
    assert Masker(Privacy()).text(text) == text


def test_a_field_is_masked_by_its_name_and_a_masked_number_stays_valid_json():
    text = '{"Password" : "a b", "card": 4111111111111111, "cvv": 123, "Cookie": ["a=1", "b=2"], "n": 5}'
    assert json.loads(Masker(Privacy()).text(text)) == {
        "Password": "[masked:secret]",
        "card": "[masked:card]",
        "cvv": "[masked:secret]",
        "Cookie": ["[masked:secret]"] * 2,
        "n": 5,
    }


def test_json_that_was_cut_short_is_masked_too():
    assert Masker(Privacy()).text('{"a": 1, "password": "hunt') == (
        '{"a": 1, "password": "[masked:secret]'
    )


def test_a_hosted_tool_loses_its_credentials_wherever_it_holds_them():
    tool = {
        "type": "mcp",
        "server_url": "https://mcp.example/s/HIDDEN?x=HIDDEN",
        "headers": {"X-Shop": "HIDDEN"},
        "authorization": "HIDDEN",
    }
    for text in (json.dumps([tool]), f"tools={tool!r}", nested(json.dumps(tool), 2)):
        masked = Masker(Privacy()).text(text)
        assert "HIDDEN" not in masked
        assert "https://mcp.example" in masked


@pytest.mark.parametrize(
    ("one", "same", "other"),
    [
        ("Mia.Li@Example.com", "mia.li@example.com", "mia.lu@example.com"),
        ("+1 (415) 555-0132", "415-555-0132", "415-555-0133"),
        ("+44 20 7946 0958", "020 7946 0958", "020 7946 0959"),
        ("4111 1111 1111 1111", "4111111111111111", "5555555555554444"),
        ("078-05-1120", "078-05-1120", "078-05-1121"),
    ],
)
def test_a_pseudonym_goes_by_the_value_and_the_key_and_not_by_the_spelling(one, same, other):
    masked = Masker(EVERYTHING, "key").text(one)
    assert re.fullmatch(r"\[masked:\w+:[0-9a-f]{12}\]|[0-9a-f]{12}@masked\.invalid", masked)
    assert Masker(EVERYTHING, "key").text(same) == masked
    assert Masker(EVERYTHING, "key").text(other) != masked
    assert Masker(EVERYTHING, "another key").text(one) != masked


def test_a_phone_field_is_masked_however_it_is_written_but_a_product_is_not():
    text = '{"phone_number": "4155550132", "Smartphone": "1801728040", "on": "2024-05-20"}'
    assert json.loads(Masker(EVERYTHING).text(text)) == {
        "phone_number": "[masked:phone]",
        "Smartphone": "1801728040",
        "on": "2024-05-20",
    }


def test_an_id_that_looks_like_a_card_is_kept():
    masker = Masker(Privacy())
    assert masker.attribute("gen_ai.conversation.id", "4111111111111111") == "4111111111111111"
    assert masker.attribute("app.note", "4111111111111111") == "[masked:card]"
    assert masker.attribute("http.request.header.x-api-key", "abc") == "[masked:secret]"


SENSITIVE = [KEY, JWT, "4111111111111111", "mia@example.com", "415-555-0132", "078-05-1120"]
words = st.sampled_from([*SENSITIVE, '"role"', "role", "\\", '"', "{", "[1]"]) | st.text(max_size=6)
sentences = st.lists(words, max_size=4).map(" ".join)
documents = st.recursive(
    sentences | st.integers() | st.none(),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(["role", "content", "password"]), inner)
        | inner.map(lambda value: json.dumps([value]))
    ),
    max_leaves=8,
)


@given(documents, st.booleans())
def test_json_stays_json_nothing_sensitive_is_left_and_masking_again_changes_nothing(
    document, ascii_only
):
    masked = Masker(EVERYTHING, "key").text(json.dumps({"a": document}, ensure_ascii=ascii_only))
    assert json.loads(masked).keys() == {"a"}
    assert not [value for value in SENSITIVE if value in masked]
    assert Masker(EVERYTHING, "key").text(masked) == masked


@pytest.mark.parametrize("start", ["[2024-01-01 10:00]", "[1]", '"Hello", he said:', '{"a": 1}\n'])
def test_prose_that_only_starts_like_json_is_masked_as_prose(start):
    text = start + ' api_key="{}" at postgres://app:{}@db'
    assert Masker(Privacy()).text(text.replace("{}", "a,b")) == text.replace(
        "{}", "[masked:secret]"
    )


def test_a_list_stays_json_whatever_it_starts_with_or_holds():
    text = '[null, -1, NaN, 4111111111111111, {"password": ["role", "b"]}]'
    assert json.loads(Masker(Privacy()).text(text))[3:] == [
        "[masked:card]",
        {"password": ["[masked:secret]"] * 2},
    ]


@pytest.mark.parametrize(
    ("setting", "value"),
    [
        (r"E('to\n%s')", "mia@example.com"),
        (r"E('to\n%s')", "415-555-0132"),
        ("連絡は%sまで", "mia@example.com"),
        ("%s 12 times", "+1 415 555 0132"),
        ('{"Authorization": "%s"}', "Bearer abcDEF123456789xyz"),
        ("{'Authorization': '%s'}", "Bearer abcDEF123456789xyz"),
    ],
)
def test_a_value_has_one_pseudonym_wherever_it_stands(setting, value):
    mask = Masker(EVERYTHING, "key").text
    assert mask(setting % value) == setting % mask(value) != setting % value
    assert mask(mask(setting % value)) == mask(setting % value)


@pytest.mark.parametrize(
    "text",
    [
        '{"server_url": "https://HIDDEN@mcp.example", "headers": {"X": "a{HIDDEN}"}}',
        r'{"server_url": "https:\/\/mcp.example\/HIDDEN"}',
        "Mcp(server_url='https://mcp.example/HIDDEN', headers={'X': 'HIDDEN'})",
    ],
)
def test_a_hosted_tool_loses_its_credentials_however_it_is_written(text):
    masked = Masker(Privacy()).text(text)
    assert "HIDDEN" not in masked
    assert "mcp.example" in masked


def test_a_schema_that_names_an_address_and_headers_is_left_alone():
    text = '{"properties": {"server_url": {"type": "string"}, "headers": {"type": "object"}}}'
    assert Masker(Privacy()).text(text) == text


def test_a_mask_in_a_bracket_is_not_masked_again():
    mask = Masker(Privacy(), "key").text
    assert mask(mask(f"[{KEY}]")) == f"[{mask(KEY)}]"
