"""The ordinary ways of writing a secret, a card or an id. «These marks» say what must be masked."""

import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from opentelemetry.exporter.otlp.proto.common._internal import _encode_attributes
from opentelemetry.proto.trace.v1.trace_pb2 import Span

from shadowloop.records.privacy import Privacy
from shadowloop.rules.masking.masker import Masker
from shadowloop.sdk.export.redaction import masked_attributes
from shadowloop.server.facts.fact import Fact
from shadowloop.server.ingest.masking import mask_facts
from tests.support.removal import facts_of, turn_spans

NUMBER = "4539148803436467"  # It passes Luhn's check.

SECRETS = [
    # JSON
    '{"name": "password", "value": "«a b»"}',
    '{"value": "«plain»", "role": "user", "name": "DB_PASSWORD"}',
    '{"env": [{"name": "HOST", "value": "db"}, {"name": "SHOP_TOKEN", "value": "«plainword»"}]}',
    '{"headers": [["Accept", "a/b"], ["X-Api-Key", "«plain»"], ["Authorization", "Basic «YTpi»"]]}',
    '{"rawHeaders": ["Accept", "a/b", "Authorization", "Bearer «plain»"]}',
    '{"password": {"value": "«a b»", "updated_at": "2024-01-01", "length": 3}}',
    '{"api_keys": ["«one»", "«two»"], "n": "three"}',
    '{"api_keys": [{"id": "k1", "role": "admin", "name": "ci", "key": "«one»"}]}',
    '{"secrets": {"db": "«one»"}, "credentials": {"username": "bob", "pass": "«plain»"}}',
    '{"token": "«swordfish»"}',
    '{"tokens": ["«abc123def»"]}',
    '{"ParameterKey": "DbPassword", "ParameterValue": "«one»"}',
    '{"key": "password", "value": {"stringValue": "«one»"}}',
    '{"cookies": [{"name": "sid", "value": "«abc123»", "path": "/"}]}',
    '{"kind": "Secret", "data": {"db": "«aHVudGVy»"}}',
    '{"selector": "#password", "text": "«one»"}',
    '{"args": ["curl", "-u", "bob:«one»", "--password", "«two»", "mysql", "-p«three»"]}',
    '{"password_confirmation": "«one»", "pin": "«4821»", "SecretString": "«two»"}',
    '{"db": {"sensitive": true, "value": "«one»"}, "jwt": "«a1b2c3»", "security_answer": "«Rex»"}',
    '{"columns": ["user", "password"], "rows": [["bob", "«one»"]]}',
    # Reprs, and JSON in prose
    "Error({'name': 'password', 'value': '«a b»'})",
    "{'password': {'value': '«one»'}, 'api_keys': ['«two»', '«three»']}",
    "headers=[(b'authorization', b'Bearer «one»'), (b'accept', b'a/b')]",
    "[{'name': 'API_KEY', 'value': '«one»'}, {'name': 'HOST', 'value': 'db'}]",
    '"user","password"\n"bob","«swordfish»"',
    "V1EnvVar(name='DB_PASSWORD', value='«one»', value_from=None)",
    "get(url, auth=('bob', '«one»'))",
    "Settings(password=SecretStr('«one»'))",
    "Command '['mysql', '-uroot', '-p«one»']' failed",
    'It\'s here:\n```json\n{\n  "name": "password",\n  "value": "«one»"\n}\n```',
    r'400 "{\"name\": \"password\", \"value\": \"«one»\"}"',
    "{'arguments': '{\"api_keys\": [\"«one»\"]}'}",
    "{ name: 'API_KEY', value: '«one»' }",
    "HTTPBasicAuth('bob', '«one»')",
    'api_key: str = "«one»"',
    # YAML
    "env:\n- {name: API_TOKEN, value: «swordfish»}",
    "stringData:\n  url: «swordfish»\nkind: Secret",
    "env:\n  - name: HOST\n    value: db\n  - name: DB_PASSWORD\n    value: «swordfish»\n",
    'env:\n- value: "«a b»"\n  name: API_KEY\n- name: HOST\n  value: db',
    "db:\n  password: «swordfish»  # old\n  user: bob",
    "password: «correct horse battery staple»",
    "password:\n  value: «swordfish»\nhost: db",
    "api_keys:\n- «first»\n- «second»\nhosts:\n- db",
    "private_key: |\n  «abc\n  def»\nhost: db",
    "kind: Secret\ndata:\n  db: «aHVudGVy»\nmetadata:\n  name: shop",
    r"Message(content='env:\n- name: DB_PASSWORD\n  value: «swordfish»\n')",
    # XML and tables
    "<user>bob</user><password>«a b»</password>",
    '<wsse:Password Type="text">«one»</wsse:Password>',
    "<apiKey><![CDATA[«a<b»]]></apiKey>",
    '<add key="ApiKey" value="«one»"/><add key="Host" value="db"/>',
    "<property><name>db.password</name><value>«one»</value></property>",
    '<entry key="password">«one»</entry>',
    "<key>Password</key><string>«one»</string>",
    "user,password\nbob,«swordfish»\nann,«hunter2»",
    "| name | api_key |\n| --- | --- |\n| ci | «hunter2» |",
    "&lt;password&gt;«one»&lt;/password&gt;",
    # Commands and settings
    "echo «one» | docker login --password-stdin; htpasswd -b file bob «two»",
    "smbclient //host/share -U bob%«one» && gh secret set SHOP --body «two»",
    '{"token": "«s3cr3t value»", "pw": "«hunter2»"}',
    "sqlplus bob/«one»@shop",
    "curl -u bob:«swordfish» https://shop.example",
    "curl -X POST \\\n  --user 'bob:«a b»' https://shop.example",
    "curl -su bob:«one» x; curl --user=bob:«two» x",
    'curl -H "X-Api-Key: «hunter2»" -H "Authorization: Token «plain»" x',
    "tool --password «swordfish» --token=«hunter2» --api-key '«a b»' --verbose",
    "mysql -u root -p«swordfish» shop && mysql -p'«a b»'",
    "sshpass -p «swordfish» ssh -p 2222 host",
    "docker login -u bob -p «swordfish» && docker run -p 80:80 -u 1000:1000 app",
    'sh -c "redis-cli -a «swordfish» ping"',
    "export SHOP_TOKEN=«swordfish»\nPGPASSWORD=«a&b,c» psql\nPWD=/home/bob",
    "STRIPE_KEY=«a1b2c3d4e5f6g7h8»\nDB_PASS='«a b»'\nHOST=db",
    "ENV API_KEY «swordfish»",
    "Server=db;User Id=bob;Password=«a b»;Pwd=«{c;d}»;",
    "postgres://bob:«p@ss»@db/shop redis://:«one»@db bob:«two»@tcp(db)/shop",
    "jdbc:mysql://db/shop?user=bob&password=«swordfish»&ssl=true",
    "[db]\npassword = «swordfish»\nhost = db",
    "machine shop.example login bob password «swordfish»",
    "CREATE USER bob IDENTIFIED BY '«a b»';",
    "os.environ['API_KEY'] = '«one»'",
    "**Password:** `«a b»`",
    "The password has been successfully updated to '«1x1y-2z3w»'. Your password was reset to «Tq9!zz».",
    "We have the password provided by the user: '«1x1y-2z3w»'. The API key is now: «k3j9xQ2aa7».",
    "My password is «swordfish». Please change the password to «hunter2».",
]
CARDS = [
    *(f"{word}«{NUMBER}»" for word in ("card_", "cc-", "visa", "backup_", "Customer: ", "use ")),
    *(f"«{gap.join(re.findall('....', NUMBER))}»" for gap in (".", " - ", "_", "%20", "\u2013")),
    f"«{NUMBER}»-12/27 and «{NUMBER}».0",
    f"card number «{NUMBER}1227»",
    "2024 «4539 1488 0343 6467» 123",
    "pay for my order «4539 1488 0343 6467»",
    f"The card on this order is «{NUMBER}»",
    f'{{"note": "«{NUMBER}»", "card_id": "«{NUMBER}»", "payment_id": "card_«{NUMBER}»"}}',
    f'{{"order_id": "I paid with «{NUMBER}»"}}',
    f"order_id,card\n{NUMBER},«{NUMBER}»",
    '{"card_number": "«6759649826438453»"}',
]
KEPT = [
    f'{{"order": {{"number": "{NUMBER}"}}, "page": {{"token": "CiAKGjBpNDd2Nmp2"}}}}',
    f'{{"order_id": "{NUMBER}", "userId": {NUMBER}, "ids": ["{NUMBER}"], "order": "{NUMBER}"}}',
    f'{{"tracking_number": "4539 1488 0343 6467", "name": "order_id", "value": "{NUMBER}"}}',
    f"{{'order_ids': ['{NUMBER}', '{NUMBER}']}} <orderId>{NUMBER}</orderId> user_id={NUMBER}",
    f"Refund order {NUMBER} to my card. My order number is {NUMBER}. **Order ID:** #{NUMBER}",
    f"orders {NUMBER}, {NUMBER} and {NUMBER}; GET /orders/{NUMBER}; ORD-{NUMBER}; call_{NUMBER}",
    f"a{NUMBER}f 0.{NUMBER} {NUMBER}.25 {NUMBER}123",
    '{"token": "Hello", "logprob": -0.1, "top_logprobs": [{"token": "Greetings", "logprob": -2}]}',
    "TokenLogprob(token='Greetings', bytes=[71], logprob=-0.1)",
    '{"pagination": {"token": "CiAKGjBpNDd2Nmp2"}, "NextToken": "CiAKGjBpNDd2Nmp2", "token": 512}',
    '{"tokens": ["Hello", "world"], "max_token": "100000", "eos_token": "endoftext"}',
    '{"name": "reset_password", "role": "tool", "content": "done", "has_password": "yes"}',
    '{"password": {"type": "string", "description": "At least 8", "anyOf": [{"format": "x"}]}}',
    '{"authorization": {"status": "approved", "amount": 20}, "cookie": "chocolate chip"}',
    "- name: DB_PASSWORD\n  valueFrom:\n    secretKeyRef:\n      name: shop\n      key: db",
    "Your password was reset to keep you safe. The token is set to expire. Password changed: yes.",
    "The password was changed: 2024-05-01. The token is set to 3600 seconds.",
    "cookie: 250 calories. My password is incorrect. The token is 8 characters long.",
    "Password:\n- must have 8 characters\npassword: The user's password\ntoken: str",
    "password: ${DB_PASSWORD}\nsecret: {{ .Values.secret }}\napi_key: <your key>",
    "Use --password to set it, as in mysql -p<password> or curl -u bob:$PASSWORD, or mysql -p shop",
    "token = get_token()\npassword = args.password\nconnect(password=pw, token=token)",
]


def shown(shape, mask):
    return re.sub("«([^»]*)»", mask, shape)


def in_json(text):
    return json.dumps([{"role": "tool", "content": json.dumps({"output": text})}])


def at_ingest(values, masker=None):
    """The attributes of a span after the collector's masks."""
    body = Span(attributes=_encode_attributes(values), flags=1).SerializeToString()
    envelope = facts_of(*turn_spans("chat"))[0].envelope
    fact = Fact("span", "t", "t", 0, [body], envelope)
    (masked,) = mask_facts([fact], masker or Masker(Privacy()))
    return list(Span.FromString(masked.body).attributes)


@pytest.mark.parametrize(
    ("shape", "mask"),
    [(text, "[masked:secret]") for text in SECRETS]
    + [(text, "[masked:card]") for text in CARDS]
    + [(text, "") for text in KEPT],
)
def test_just_the_sensitive_part_is_masked_in_text_and_in_json_and_at_ingest(shape, mask):
    text, masked = shown(shape, r"\1"), shown(shape, mask)
    masker = Masker(Privacy())

    assert masker.text(text) == masked
    assert masker.text(masked) == masked
    assert masker.text(in_json(text)) == in_json(masked)
    assert at_ingest({"a": in_json(text)}) == _encode_attributes({"a": in_json(masked)})


@pytest.mark.parametrize(
    "shape",
    [
        {"env.0.value": "«one»", "env.1.value": "db", "env.0.name": "API_KEY"},
        {"db.password.value": "«one»", "app.api_keys.0": "«two»", "app.token": "«three»"},
        {"process.command_args": ["curl", "-u", "bob:«one»", "--password", "«two»"]},
        {"app.env": [{"name": "DB_PASSWORD", "value": "«one»"}, {"name": "HOST", "value": "db"}]},
        {"app.login": {"password": {"value": "«one»"}, "headers": [["Cookie", "«a=b»"]]}},
        {"llm.tools.0.headers.X-Shop": "«one»", "llm.tools.0.name": "shop"},
        {"user.id": NUMBER, "shadowloop.case": NUMBER, "app.orderId": int(NUMBER)},
        {"shadowloop.labels": json.dumps({"user": NUMBER}), "gen_ai.token.type": "input"},
    ],
)
def test_attributes_are_masked_alike_in_the_sdk_and_at_ingest(shape):
    written = json.dumps(shape, ensure_ascii=False)
    values, masked = (json.loads(shown(written, mask)) for mask in (r"\1", "[masked:secret]"))

    assert json.dumps(masked_attributes(values, Masker(Privacy()))) == json.dumps(masked)
    assert at_ingest(values) == _encode_attributes(masked)


def test_a_hosted_tool_in_several_attributes_loses_the_path_of_its_address():
    values = {"llm.tools.0.server_url": "https://mcp.example/HIDDEN"}
    assert at_ingest(values) == _encode_attributes(
        {"llm.tools.0.server_url": "https://mcp.example"}
    )


def test_an_address_in_a_url_has_the_pseudonym_of_the_address():
    mask = Masker(Privacy(emails=True), "key").text
    assert mask("/find?to=mia%40example.com") == f"/find?to={mask('mia@example.com')}"


@given(st.integers(4 * 10**14, 5 * 10**14 - 1))
def test_of_ten_numbers_in_a_row_one_is_a_card_in_prose_and_none_as_an_id(start):
    mask = Masker(Privacy()).text
    numbers = [f"{start}{last}" for last in range(10)]
    ids = [json.dumps({"order_id": number, "note": f"about order {number}"}) for number in numbers]

    assert (
        sum(mask(f"I paid with {number}.") == "I paid with [masked:card]." for number in numbers)
        == 1
    )
    assert list(map(mask, ids)) == ids


PIECES = sorted({piece for text in SECRETS + CARDS for piece in re.findall(r"\w+|\W", text)})


@given(st.lists(st.sampled_from([*PIECES, "password", "\n", '"', ": "]), max_size=30).map("".join))
def test_any_mixture_of_formats_stays_a_json_string(text):
    (message,) = json.loads(Masker(Privacy(), "key").text(in_json(text)))
    assert json.loads(message["content"]).keys() == {"output"}
