import pytest

from shadowloop.records.errors import InputError
from shadowloop.server.config.file import load_config


@pytest.fixture
def load(tmp_path):
    def load(text, encoding="utf-8"):
        path = tmp_path / "settings.toml"
        path.write_bytes(text.encode(encoding))
        return load_config(path)

    return load


def test_defaults_are_merged_key_by_key(load):
    config = load("""
        [agents."*"]
        read_tools = ["get_*"]
        breaker = { max_steps = 7, max_repeats = 2 }
        [agents.support]
        reference = 2
        breaker = { max_steps = false }
    """)
    support, other = config.agent("support"), config.agent("other")
    assert (support.read_tools, support.reference) == (("get_*",), "2")
    assert (support.breaker.max_steps, support.breaker.max_repeats) == (None, 2)
    assert (other.breaker.max_steps, other.reference) == (7, None)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[agent.a]", 'unknown key "agent"; did you mean "agents"'),
        (
            "[agents.a]\nread_tool = []",
            '"agents.a": unknown key "read_tool"; did you mean "read_tools"',
        ),
        (
            '[agents.a]\n[agents."*"]\nReference = "x"',
            r'"agents.\*": unknown key "Reference"; did you mean "reference"',
        ),
        ("[agents.a.breaker]\nmax_step = 1", 'did you mean "max_steps"'),
        ("[agents.a.breaker]\nmax_steps = -1", "max_steps must be above 0"),
        ("[agents.a.candidates.c]\nsample = 0.5", '"agents.a.candidates.c": give one of "model"'),
        (
            '[agents.a.candidates.c]\nmodel = "m"\nsample = 10',
            'c.sample": .* less than or equal to 1',
        ),
        ('[agents.a.candidates.c]\nmodel = "m"\nbase_url = "localhost:80"', "starts with http://"),
        (
            '[agents.a.candidates.c]\nmodel = "m"\nparameters = { store = true }',
            "set by the mirror",
        ),
        ('[agents.a]\nerror_pattern = "("', 'error_pattern": .*regular expression'),
        ('[agents.a]\nread_tools = "get_*"', 'read_tools": Input should be a list'),
        ('[agents.a]\nignore_arguments = ["summary"]', r'as in "\*.summary"'),
        ("[agents.a]\nreference = v1", "not valid TOML.*line 2"),
    ],
)
def test_a_mistake_is_named_with_its_place(load, text, message):
    with pytest.raises(InputError, match=f"settings.toml: .*{message}"):
        load(text)


def test_a_file_saved_on_windows_reads_the_same(load):
    text = '[agents.a]\nreference = "é"\n'
    assert load(text.replace("\n", "\r\n"), "utf-8-sig") == load(text)
    with pytest.raises(InputError, match="save it as UTF-8"):
        load(text, "utf-16")


def test_only_a_named_file_must_exist(tmp_path):
    assert load_config(None).agents == {}
    with pytest.raises(InputError, match=r"absent\.toml: No such file"):
        load_config(tmp_path / "absent.toml")


def test_candidates_do_not_change_the_judgement_but_tools_do(load):
    plain = load("").judgement
    assert load('[agents.a.candidates.c]\nmodel = "m"').judgement == plain
    assert load('[agents.a]\nread_tools = ["x"]').judgement != plain


def test_only_what_decides_the_answers_changes_a_candidates_definition(load):
    def definition(more):
        return (
            load(f'[agents.a.candidates.c]\nmodel = "m"\n{more}')
            .agent("a")
            .candidates["c"]
            .definition
        )

    assert definition("sample = 0.1\nconcurrency = 2") == definition("")
    assert (
        len(
            {
                definition(setting)
                for setting in ("", 'system_prompt = "x"', "parameters = { seed = 1 }")
            }
        )
        == 3
    )
