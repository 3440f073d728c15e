"""Each construct, rewritten, must render in both engines as the original does in Jinja2."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gguf2ir.tokenizer.chat.check import rewrite
from gguf2ir.tokenizer.chat.conversations import Conversation
from gguf2ir.tokenizer.chat.engines import GenAI, Jinja, RenderError
from tests.support.fuzzing import fuzzed
from tests.tokenizer import random_template

VARIABLES = {
    "text": "a-b c-B  é\n\nend\n",
    "numbers": [3, 1, 2, 0],
    "words": ["b", "C", "a"],
    "rows": [
        {"n": 2, "k": "x", "f": {"name": "p"}},
        {"n": 1, "k": None, "f": {"name": "q"}},
        {"n": 2, "f": {"name": "o"}},
    ],
    "data": {"z": 1.5, "B": None, "a": [True, "it's", {}], "empty": {}, "list": []},
}
EXPRESSIONS = """
missing is undefined, text is not undefined, data.B is undefined
data.B is defined, data.missing is none, data.B is none, data.missing is iterable
missing is false, 1 is true, 0 is false, true is true, true is number
text is sequence, data is sequence
true is sameas true, 1 is sameas true, 3 is odd, 3 is even, 6 is divisibleby 3, 'a' is lower, 'a' is upper
1 is in numbers, 1 is eq 1, 1 is equalto 2, 1 is ne 2, 1 is lt 2, 1 is le 2, 1 is gt 2, 1 is ge 1
'x' 'y', '\\u00e9\\x41', "'\\"\\\\"
'yes' if data.empty else 'no', data.empty or 'other', not data.empty, text and 'second', data.z and numbers
7 / 2, -3|abs, 2|float, 2 * numbers|length, 1 < 2 < 2
1 ~ 2 == '12', 'n' ~ data.z ~ data.B ~ data.missing ~ missing
data|string, data.z|string, data.z|trim, data.missing|string
text[0], words[5] is defined, words[-1][0], numbers[:9], numbers[-9:], words[1:-1], 'abc'[-5:]
text|replace('-', '+'), text|replace('-', 1, 1)
'hELLO wORLD'|capitalize, 'hELLO wORLD'|title, 'xax'|trim('x'), 'aB'.capitalize(), 1|lower, true|upper
text|indent, text|indent(2, first=true), text|indent('>', blank=true)
missing|default, missing|d('x'), ''|default('x', true), missing|length, missing|items|list
data|list, 'ab'|list, numbers|first, data|last, numbers|reverse|list, 'abc'|reverse
numbers|sort, words|sort, words|sort(case_sensitive=true)
rows|sort(attribute='n', reverse=true), rows|sort(attribute='f.name')
numbers|min, numbers|max, words|max, rows|min(attribute='n'), numbers|sum, rows|sum(attribute='n')
data|dictsort|join(attribute=0), (data|dictsort(true))[0][0], ({'a': 2, 'b': 1}|dictsort(by='value'))[0][0]
data|join('|'), rows|join(',', attribute='f.name'), [1.5, none]|join
numbers|select|list, numbers|reject('gt', 1)|list, rows|selectattr('k')|list, rows|rejectattr('k')|list
rows|selectattr('f.name', 'in', ['p', 'o'])|list, rows|selectattr('n', '!=', 2)|list, words|select('string')|list
data|tojson(ensure_ascii=false), data|tojson(indent=2), data|tojson(separators=(',', ':'), sort_keys=true)
text.split(), text.split('-', 1), text.rsplit('-', 1), text.rsplit('-'), text.splitlines()
text.find('c'), text.find('?'), 'a-b-c'.rfind('-'), text.count('-'), numbers.count(1), ', '.join(words)
text.startswith(('x', 'a')), text.endswith(('x', 'y')), text.removeprefix('a-'), text.removesuffix('d\\n')
text.partition('-')|list, text.rpartition('?')|list, '12'.isdigit(), 'a'.isdigit(), ' '.isspace(), data.values()|list
'{} and {name}{{}}'.format(1.5, name=text), '{1}{0}'.format('a', 'b'), '%s%% of %d' % ('x', 2), '%s!'|format(text)
2 ** 3, -1 // 2, -1 % 3, 0 in numbers, '' not in ['', 'a'], rows[1] == rows[-2], numbers != numbers[:]
dict(a=1), range(3)[1], ('a',)|length
""".strip().splitlines()
STATEMENTS = [
    "{% raw %}{{ x }}{% endraw %}",
    "a\n  {{ 1 }}\n  {%+ if true %}b{% endif +%}\nc",
    "{% for x in numbers %}{% if x == 3 %}{% set seen = 'first' %}{% endif %}[{{ seen }}]{% endfor %}",
    "{% set x = 'outer' %}{% for x in numbers %}{% endfor %}{{ x }}",
    "{% for x in words %}{% for x in numbers %}{% endfor %}{{ x }}{% else %}none{% endfor %}",
    "{% set items = 1 %}{% macro m(length) %}{{ length|length }}{% endmacro %}"
    "{{ data|items|list|length }}{{ m(length='ab') }}",
    "{% macro m(text) %}[{{ text }}]{% endmacro %}{{ m() }}",
    "{% macro m(x) %}[{{ x }}]{% endmacro %}{% for k, v in data|items %}{{ m(data[k]) }}{{ v }}{% endfor %}",
    "{% set ns = namespace() %}{% set ns.x %}a{% endset %}{% set y | upper | reverse %}bc{% endset %}{{ ns.x }}{{ y }}",
    "{% set x = data.get('B') %}{{ x }}{{ {'default': none}.default }}",
    "{% if (text if data.empty else 0) %}a{% elif data.B == numbers %}b{% else %}c{% endif %}",
    "{% filter replace('a', 'b') %}banana{% endfilter %}",
    "{% set seen = [] %}{% do seen.append(1) %}{{ seen }}",
    "{% generation %}{% for x in numbers if x is odd %}{{ x }}{% break %}{% endfor %}{% endgeneration %}",
]
SOURCES = [*(f"{{% for x in [{line}] %}}{{{{ x }}}};{{% endfor %}}" for line in EXPRESSIONS), *STATEMENTS]
CONVERSATION = Conversation("", [{"role": "user", "content": "Hi"}], (), variables=VARIABLES)


def in_genai(source, folder):
    try:
        return GenAI(source, {}, folder).render(CONVERSATION)
    except RenderError as error:
        return error


@pytest.mark.parametrize("source", SOURCES, ids=[*EXPRESSIONS, *STATEMENTS])
def test_the_rewritten_form_renders_alike(source, tmp_path):
    expected = Jinja(source, {}).render(CONVERSATION)
    assert in_genai(source, tmp_path) != expected
    rewritten, _ = rewrite(source)
    assert in_genai(rewritten, tmp_path) == expected
    assert Jinja(rewritten, {}).render(CONVERSATION) == expected


@fuzzed
@given(seed=st.integers(0, 2**32))
def test_a_random_template_renders_alike_when_rewritten(seed, tmp_path):
    source = random_template.random_template(seed)
    conversation = Conversation("", CONVERSATION.messages, (), variables=random_template.VARIABLES)
    expected, (rewritten, _) = Jinja(source, {}).render(conversation), rewrite(source)
    assert Jinja(rewritten, {}).render(conversation) == expected, source
    assert GenAI(rewritten, {}, tmp_path).render(conversation) == expected, source


@pytest.mark.parametrize(
    ("expression", "is_gap"),
    [("x is undefined", True), ("x|replace('a', 'b')", True), ("x.split()", True), ("x.split(',')|length", False)],
)
def test_it_tells_whether_minja_would_reject_the_original(expression, is_gap):
    assert rewrite(f"{{{{ {expression} }}}}")[1] == is_gap
