"""Seeded random templates that are well typed, so that most of them render."""

import random
import re

VARIABLES = {
    "s": "a-b C  d\n\nend",
    "t": "é 東京",  # Never measured or cut: minja counts bytes.
    "n": 3,
    "numbers": [3, -1, 0, 2],
    "words": ["b", "", "Ca"],
    "data": {"k": "v", "n": 2, "nothing": None, "empty": {}},
}
# A capital letter between < and > stands for a string, an integer, a boolean, a list of strings or any value.
_LEAVES = {
    "S": ["s", "'-'", "''", "' x '", "'it\\'s %}'", '"{{\\n"', "data.k", "data['k']", "words[0]", "x"],
    "I": ["n", "0", "1", "2", "-1", "7", "data.n", "numbers[1]"],
    "B": ["true", "false", "(missing is defined)", "(data.nothing is none)", "(data.missing is undefined)"],
    "L": ["words", "[]", "['a', 'B']"],
    "A": ["none", "data", "data.empty", "numbers", "1.5", "data.nothing"],
}
_RULES = {
    "S": """<S> + <S>; <S> ~ <A>; <A> ~ <S> ~ <I>; <S> if <A> else <S>; <S>|trim; <S>.strip(); <S>.lstrip('a ')
        <S> or <S>
        <S>|replace('-', <S>); <S>|upper; <S>|lower; <L>|join(<S>); <S>.join(<L>); <A>|string; <A>|tojson; <S> and <S>
        <A>|tojson(indent=2); <S>[:<I>]; <S>[<I>:]; <S>.split('-')[0]; <S>|indent(2); <S>|default('d', true); <S> * 2
        '%s-%d' % (<S>, <I>); '{}:{}'.format(<A>, <S>); <S>.removeprefix(<S>); <S>.removesuffix(<S>); m(<S>)
        <L>|first|default(''); <L>|last|default(''); <S>.partition(' ')[2]; data.get(<S>, 'no')|string; <S>|reverse""",
    "I": """<I> + <I>; <I> - <I>; <I> * <I>; <I> // 2; <I> % 3; -<I>; <I>|abs; <L>|length; <S>|length; <S>.count('-')
        <I> if <B> else <I>; [<I>, <I>]|max; [<I>, <I>]|sum; <S>.find('b'); <I> or <I>; <I> ** 2; <I>|string|int""",
    "B": """<B> and <B>; <B> or <B>; not <A>; <I> < <I>; <I> <= <I> < <I>; <S> == <S>; <S> != <S>
        <S> in <S>; <S> in <L>; <S> not in <L>; <S> in data; <A> is string; <A> is mapping; <A> is none
        <A> is number; <A> is sequence
        <A> is iterable; <I> is odd; <S>.startswith(<S>); <S>.endswith(<S>); <A> == <A>; <B> is true; <L> != <L>""",
    "L": """<L> + <L>; [<S>, <S>]; <S>.split('-'); <S>.split(); <S>.splitlines(); <L>[<I>:]; <L>[:<I>]; <L>[::-1]
        <L>|sort; <L>|select|list; <L>|reject('eq', <S>)|list; <L>|map('trim')|list; <L>|reverse|list; data|list
        <S>.split(' ', <I>); <S>.rsplit(' ', 1); <L> if <B> else <L>; <S>|list; <L>|unique|list""",
    "A": "<S>; <I>; <B>; <L>; {'a': <A>}; [<A>]",
    "T": """{{ <S> }}; {{ <I> }}; {{ <B> }}; {{- <S> -}}; {{ t ~ <S> }}; <T> <T>; <T>\\n  <T>
        {% set x = <S> %}<T>; {# c #}<T>
        {% if <A> %}<T>{% elif <B> %}<T>{% else %}<T>{% endif %}; {% for x in <L> %}<T>{{ loop.index }}{% endfor %}
        {%- for y in <L> if <B> -%} <T> {%- else %}<T>{% endfor %}; {% set x %}<T>{% endset %}{{ x }}
        {% for y in <L> %}{% if <B> %}{% continue %}{% endif %}{% set ns.v = ns.v ~ y %}<T>{% endfor %}{{ ns.v }}
        {% filter trim %}<T>{% endfilter %}; {% for k, v in data.items() %}{{ k }}{{ v }}<T>{% endfor %}""",
}
_OPENING = "{% set x = 'x' %}{% set ns = namespace(v='') %}{% macro m(a, b='!') %}{{ a }}{{ b }}{% endmacro %}."


def random_template(seed):
    rng = random.Random(seed)

    def expand(kind, depth):
        if kind != "T" and (depth <= 0 or rng.random() < 0.25):
            return rng.choice(_LEAVES[kind])
        rules = [rule.strip() for rule in re.split(";|\n", _RULES[kind])]
        rule = rng.choice(rules[:4] if depth <= 0 else rules).replace("\\n", "\n")
        text = re.sub("<([SIBLAT])>", lambda hole: expand(hole[1], depth - 1), rule)
        return text if kind == "T" else f"({text})"

    return _OPENING + expand("T", rng.randint(2, 4))
