import ast
import io
import tokenize
from pathlib import Path

import grimp
import pytest

import shadowloop
from shadowloop.server.pipeline import warehouse
from shadowloop.server.pipeline.warehouse import table_sources, without_docstrings

LAYOUT = {tokenize.NL, tokenize.NEWLINE, tokenize.INDENT, tokenize.DEDENT, tokenize.ENDMARKER}


def tokens(source):
    found = tokenize.generate_tokens(io.StringIO(source.decode()).readline)
    return [token for token in found if token.type not in LAYOUT]


def test_a_missing_package_is_an_error(monkeypatch):
    monkeypatch.setattr(warehouse, "_TABLE_PACKAGES", ("records", "server/moved"))
    with pytest.raises(RuntimeError, match="server/moved is missing"):
        table_sources()


def test_every_module_that_assembly_imports_is_hashed():
    graph = grimp.build_graph("shadowloop", cache_dir=None, exclude_type_checking_imports=True)
    imported = graph.find_upstream_modules("shadowloop.server.pipeline.assembler")
    root = Path(shadowloop.__file__).parents[1]
    hashed = {
        ".".join(path.relative_to(root).with_suffix("").parts).removesuffix(".__init__")
        for path in table_sources()
    }

    assert "shadowloop.server.normalize.steps" in imported
    assert imported - hashed == set()


def test_editing_a_docstring_changes_nothing_and_editing_a_text_does():
    source = b'def f():\n    """Old."""\n    return g(\n        """SELECT 1"""\n    )\n'
    assert without_docstrings(source.replace(b"Old.", b"New.\n")) == without_docstrings(source)
    assert without_docstrings(source.replace(b"1", b"2")) != without_docstrings(source)


def test_nothing_but_docstrings_is_left_out_of_any_source():
    for path in table_sources():
        source = path.read_bytes()
        if path.suffix != ".py":
            assert without_docstrings(source) == source
            continue
        docstrings = {
            (node.lineno, node.col_offset)
            for node in ast.walk(ast.parse(source))
            if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
        }
        code = iter(token.string for token in tokens(without_docstrings(source)))
        wanted = [token.string for token in tokens(source) if token.start not in docstrings]
        assert all(token in code for token in wanted), path
