import random
from datetime import date

import pytest
from model_files import (
    BOS,
    CHATML,
    CONTROLS,
    END,
    IM_END,
    IM_START,
    USER,
    write_tokenizer_files,
    write_vocabulary,
)

from anygpu.llm._errors import ModelError
from anygpu.llm._text import load_tokenizer, sandbox

HELLO = [{"role": "user", "content": "hi"}]


@pytest.fixture
def using(tmp_path):
    return lambda source: load_tokenizer(
        write_vocabulary(tmp_path / "v", source, add_bos_token=True)
    )


def controls(ids):
    return [token for token in ids if BOS <= token <= END]


def test_ids_are_those_of_the_rendered_text(using):
    tokenizer = using(CHATML)
    messages = [{"role": "user", "content": "  a[0] < b | c > d 𠀀"}]
    text = "<|im_start|>user\n  a[0] < b | c > d 𠀀<|im_end|>\n<|im_start|>assistant\n"
    assert tokenizer.render_chat(messages) == text
    assert tokenizer.encode_chat(messages) == tokenizer.encode(text, parse_special=True)
    assert tokenizer.render_chat(messages, add_generation_prompt=False).endswith("<|im_end|>\n")


def test_the_template_alone_owns_bos(using):
    assert controls(using("{{ bos_token }}x").encode_chat(HELLO)) == [BOS]
    assert controls(using("x").encode_chat(HELLO)) == []


@pytest.mark.parametrize(
    "expression",
    [
        "messages[0].content",
        "messages[0].content | trim ~ messages[1].content | trim",
        "messages | map(attribute='content') | join",
        "messages[0].content.split('</think>') | join",
        "messages[0].content | replace(' ', '') | lower",
        "'<' + messages[0].content + '>'",
        "messages | string",
        "tools | tojson(indent=1)",
        "tools | tojson(ensure_ascii=True)",
        "tools[0] | first",
        "note",
    ],
)
def test_users_text_never_becomes_a_control_token(using, expression):
    tokenizer = using("<|im_start|>{{ " + expression + " }}<|im_end|>")
    generator = random.Random(0)
    parts = [*CONTROLS, "<|im_", "end|>", "<", "|end|", "s>", " ", "</think>", "<|END|>", "é", "𠀀"]
    for _ in range(150):
        first, second = ("".join(generator.choices(parts, k=generator.randint(1, 4))) for _ in "12")
        messages = [{"role": "user", "content": first}, {"role": "tool", "content": second}]
        options = {"tools": [{first: [second]}], "note": first}
        ids = tokenizer.encode_chat(messages, **options)
        assert controls(ids) == [IM_START, IM_END]
        assert tokenizer.decode(ids) == tokenizer.render_chat(messages, **options)


@pytest.mark.parametrize(
    ("expression", "expected"),
    [("'quoted' if '<' in note else note", "quoted"), ("note | escape", "a &lt; b")],
)
def test_a_template_sees_harmless_delimiters(using, expression, expected):
    tokenizer = using("{{ " + expression + " }}")
    assert tokenizer.decode(tokenizer.encode_chat(HELLO, note="a < b")) == expected


def test_a_template_may_build_a_tag_from_a_real_role(using):
    tokenizer = using("{{ '<|' + messages[0].role + '|>' }}")
    assert tokenizer.encode_chat(HELLO) == [USER]
    assert tokenizer.encode_chat([{"role": "end"}]) == tokenizer.encode("<|end|>")


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("{{ {'b': 'é<', 'a': none} | tojson }}", '{"b": "é<", "a": null}'),
        ("{{ [1, 2] | tojson(separators=(',', ':')) }}", "[1,2]"),
        ("  {% if true %}\na\n  {% endif %}\nb\n", "a\nb"),
        ("\ufeffa\r\nb", "a\nb"),
        ("{% for i in range(5) %}{% if i == 2 %}{% break %}{% endif %}{{ i }}{% endfor %}", "01"),
        ("{% for i in 'ab' %}{{ loop.length }}{{ loop.last }}{% endfor %}", "2False2True"),
        ("{% generation %}{{ messages[0].content }}{% endgeneration %}", "hi"),
        ("{{ bos_token }}{{ eos_token }}{{ pad_token }}", "<s><|end|>"),
        ("{{ tools is none }} {{ enable_thinking }}", "True False"),
    ],
)
def test_the_dialect(using, source, expected):
    assert using(source).render_chat(HELLO, enable_thinking=False) == expected


def test_the_date(using):
    before = date.today()
    text = using("{{ strftime_now('%Y-%m-%d') }}").render_chat(HELLO)
    assert before <= date.fromisoformat(text) <= date.today()


def test_template_files_and_named_templates(tmp_path):
    listed = [{"name": "default", "template": "plain"}, {"name": "tool_use", "template": "tools"}]
    tokenizer = load_tokenizer(write_tokenizer_files(tmp_path, listed))
    assert tokenizer.render_chat(HELLO) == "plain"
    assert tokenizer.render_chat(HELLO, tools=[{}]) == "tools"
    (tmp_path / "chat_template.jinja").write_text("own file")
    assert load_tokenizer(tmp_path).render_chat(HELLO) == "own file"


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (None, "no chat template"),
        ("a\n{% if %}", "invalid at line 2"),
        ("{{ raise_exception('roles must\x1b[2J alternate') }}", r"roles must\\x1b\[2J alternate"),
        ("{{ ''.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{% include 'other' %}", "no loader"),
        ("{{ 'a' * 10**10 }}", "over the limit"),
        ("{{ 9 ** 999999999 }}", "too large"),
        (
            "{% set n = namespace(s='a') %}"
            "{% for i in range(27) %}{% set n.s = n.s ~ n.s %}{% endfor %}",
            "over the limit|ran for more",
        ),
        (
            "{% set r = range(99999) %}{% for i in r %}{% for j in r %}{% endfor %}{% endfor %}",
            "ran for more",
        ),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
    ],
)
def test_a_bad_template_fails_on_first_use_only(using, monkeypatch, source, message):
    monkeypatch.setattr(sandbox, "RENDER_SECONDS", 0.3)
    tokenizer = using(source)
    assert len(tokenizer.encode("hi")) == 2
    with pytest.raises(ModelError, match=message):
        tokenizer.encode_chat(HELLO)


@pytest.mark.parametrize(
    ("messages", "message"),
    [
        ("hi", "must be a list"),
        ([], "must be a list"),
        ([{"content": "hi"}], "message 0 must be"),
        ([{"role": "user", "content": object()}], "only JSON's types"),
        ([{"role": "user", "content": "\ud800"}], "not valid Unicode"),
    ],
)
def test_bad_conversations(using, messages, message):
    with pytest.raises(ModelError, match=message):
        using(CHATML).encode_chat(messages)
