"""Chat templates for a model that has none, or whose own cannot show tools."""

from string import Template

# `$open` and `$close` are Jinja expressions for what surrounds a turn of the speaker `role`.
_BODY = Template("""\
{%- macro opening(role) %}{{ $open }}{% endmacro -%}
{%- macro closing(role) %}{{ $close }}{% endmacro -%}
$start
{%- if tools -%}
    {{- opening('system') + 'Tools that you can call, one on each line:' -}}
    {%- for tool in tools -%}
        {{- '\\n' + (tool.function if tool.function is defined else tool) | tojson -}}
    {%- endfor -%}
    {{- closing('system') -}}
{%- endif -%}
{%- for message in messages -%}
    {{- opening(message.role) -}}
    {%- if message.reasoning_content -%}
        {{- '<think>\\n' + message.reasoning_content + '\\n</think>\\n' -}}
    {%- endif -%}
    {{- message.content or '' -}}
    {%- for call in message.tool_calls or [] -%}
        {{- '\\n' if message.content or not loop.first else '' -}}
        {{- '<tool_call>{"name": ' + call.function.name | tojson + ', "arguments": ' -}}
        {{- call.function.arguments if call.function.arguments is string else call.function.arguments | tojson -}}
        {{- '}</tool_call>' -}}
    {%- endfor -%}
    {{- closing(message.role) -}}
{%- endfor -%}
{%- if add_generation_prompt -%}
    {{- opening('assistant') -}}
{%- endif -%}
""")

_STYLES = {
    "plain": {
        "open": "'### ' + role | capitalize + ':\\n'",
        "close": "(eos_token if role == 'assistant' else '') + '\\n\\n'",
    },
    "chatml": {"open": "'<|im_start|>' + role + '\\n'", "close": "'<|im_end|>\\n'"},
}
NAMES = tuple(_STYLES)


def builtin_template(name: str, *, bos: bool) -> str:
    return _BODY.substitute(_STYLES[name], start="{{- bos_token -}}" if bos else "")
