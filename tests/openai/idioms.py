"""Ordinary Jinja, in which a template engine that is not Python's may go its own way."""

VARIABLES = {
    "text": " a-b c's <d/> é\n e ",
    "table": {"z": 1, "a": [True, None, 1.5, "it's"], "m": {}},
    "numbers": [3, 1, 2],
    "floats": [1e-7, 1e16, 0.0001, 2.5, 100.0, -0.0, 1.5e300],
    "nothing": None,
    "rows": [{"n": 2, "k": "b"}, {"n": 1, "k": "A"}],
}
TESTS = ["sequence", "iterable", "mapping", "string", "number", "none", "callable", "boolean"]
KINDS = "[text, table, numbers, nothing, absent, 1, 1.5, true, table.items(), range]"
FILTERS = """
    title capitalize upper length list first last reverse e forceescape string trim trim('ae\\x20')
    indent(2) indent(2,true) indent(width=3,first=true,blank=true) center(30) center(31) wordcount
    truncate(9,true,'..',0) truncate(12,leeway=0) replace('a','x') replace('\\x20','_',2) int float
    int(7) tojson tojson(ensure_ascii=true) default('x',true) join('.') urlencode safe
"""
METHODS = """
    split() split('-') split('\\x20',1) split(None,1) rsplit('\\x20',2) rsplit() rsplit(None,1)
    strip() strip('\\x20e') lstrip() rstrip('\\x20') splitlines() partition('-')|list
    rpartition('\\x20')|list partition('?')|list rpartition('?')|list removeprefix('\\x20a')
    removesuffix('e\\x20') title() startswith(('x','\\x20a')) endswith('\\x20') find('\\n')
    find('?') find('\\x20',2) rfind('e') index('\\n') rindex('e') count('\\x20') replace('a','')
    replace('\\x20','',1) upper() lower() casefold() ljust(30) rjust(30,'.') center(30) zfill(30)
    isdigit() join(['1','2']) split(sep='-',maxsplit=1)
"""
EXPRESSIONS = """
    table
    table | string
    table | tojson
    table | tojson(indent=2)
    table | tojson(indent='\\t', sort_keys=true)
    table | tojson(separators=(',', ':'))
    [[], {}] | tojson(indent=0)
    {1: 2, true: none}.keys() | length
    {1: 2} | tojson
    floats
    floats | tojson
    floats[0]
    floats[1] | string
    table.items() | list
    table | items | list
    table | dictsort
    table.keys() | list
    table.values() | list
    table | list
    table.get('q')
    table.get('q', 2)
    table.copy() | length
    dict(table, q=1) | list
    absent | items | list
    absent | length
    absent | list
    absent | trim
    absent | default('x')
    absent ~ 'x'
    'x' in absent
    nothing
    nothing | string
    nothing | trim
    nothing | default('x')
    nothing.field
    nothing ~ true
    numbers.index(1)
    numbers.count(1)
    numbers[::-1]
    numbers[-2:]
    numbers[9]
    numbers + [4]
    numbers * 2
    numbers | sort(reverse=true)
    numbers | sum
    numbers | max
    numbers | batch(2) | list
    numbers | select('odd') | list
    numbers | reject('in', [1]) | join(', ')
    numbers | map('string') | list
    rows | map(attribute='n') | list
    rows | selectattr('k', 'equalto', 'b') | first
    rows | sort(attribute='k') | first
    rows | join(',', attribute='k')
    rows | sum(attribute='n')
    rows | max(attribute='n')
    rows | unique(attribute='k') | list | length
    rows.0.k
    text[1:4]
    text[::-1]
    '-' * 3
    'a' 'b'
    '%s of %d' % ('one', 2)
    '%s!' % text
    '%.2f' | format(2.5)
    '{} and {x}'.format(1, x=2)
    7 / 2
    6 / 2
    -7 // 2
    -7 % 3
    2 ** 10
    2.5 | round
    2.567 | round(2)
    2.5 | round(0, 'ceil')
    3 | round
    '12' | int + 1
    1 < 2 < 3
    1 == 1.0
    true + 1
    'x' if nothing
    (1, 2)
    range(1, 7, 2) | list
    strftime_now('%d %b %Y, %A')
    bos_token ~ eos_token
    tools is iterable and tools | length > 0
"""
STATEMENTS = """
    {% for key, value in table.items() %}{{ key }}{{ loop.index }}{{ loop.revindex0 }}{% endfor %}
    {% for n in numbers if n > 1 %}{{ loop.length }}{{ loop.cycle('a', 'b') }}{% endfor %}
    {% for n in absent %}x{% else %}y{% endfor %}
    {% for n in numbers %}{% if n == 1 %}{% break %}{% endif %}{{ n }}{% endfor %}
    {% set n = 0 %}{% for m in numbers %}{{ n }}{% set n = m %}{% endfor %}{{ n }}
    {% set it = namespace(n=0) %}{% for m in numbers %}{% set it.n = m %}{% endfor %}{{ it.n }}
    {% set a, b = 1, 2 %}{{ b }}
    {% set block | trim %} x {% endset %}{{ block }}
    {% macro m(a, b=2) %}{{ a }}{{ b }}{% endmacro %}{{ m(1) }}{{ m(b=3) }}
    {% set comma = joiner() %}{% for n in numbers %}{{ comma() }}{{ n }}{% endfor %}
    {% filter upper %}x{% endfilter %}{% raw %}{{ x }}{% endraw %}{# no #}
    {% generation %}x{% endgeneration %}
    {% for n in numbers %}{{ loop.previtem is defined }}{{ loop.changed(n > 0) }}{% endfor %}
"""


def lines(text):
    return [line.strip() for line in text.strip().splitlines()]


IDIOMS = [
    *(f"{{% for it in {KINDS} %}}{{{{ it is {test} }}}} {{% endfor %}}" for test in TESTS),
    *(f"{{{{ text | {name} }}}}" for name in FILTERS.split()),
    *(f"{{{{ text.{method} }}}}" for method in METHODS.split()),
    *(f"{{{{ {expression} }}}}" for expression in lines(EXPRESSIONS)),
    *lines(STATEMENTS),
]
