"""Whether llama-server takes a request with tools, and shows them to the model as training did."""

from lightning_lora._chat.messages import Message
from lightning_lora._export.gguf.compare_text import first_difference, without_added_bos
from lightning_lora._export.gguf.prompting import Prompting, chat
from lightning_lora._export.gguf.server import Server, ServerError
from lightning_lora._export.verify import Check, from_problems

_PORT = {"type": "string", "description": "The port's name."}
_PARAMETERS = {"type": "object", "properties": {"port": _PORT}, "required": ["port"]}
_TOOLS = [{"type": "function", "function": {"name": "tide", "description": "Next tide.", "parameters": _PARAMETERS}}]
_CALL = {"id": "call00001", "type": "function", "function": {"name": "tide", "arguments": '{"port": "Leith"}'}}
_CALLED: list[Message] = [
    {"role": "assistant", "content": "", "tool_calls": [_CALL]},
    {"role": "tool", "tool_call_id": "call00001", "content": "At six"},
]


def compare_tools(server: Server, prompting: Prompting) -> Check:
    """Before a call, and after its result."""
    asked, problems = chat("When is the tide at Leith?", system=prompting.system), []
    if prompting.render(asked, _TOOLS) is None:
        return Check("tools", None, "the chat template shows no tools of a request")
    for messages in (asked, [*asked, *_CALLED]):
        if (trained := prompting.render(messages, _TOOLS)) is None:
            continue
        try:
            server.chat(messages, _TOOLS)
            found = server.render_with_tools(messages, _TOOLS)
        except ServerError as error:
            return Check("tools", False, str(error))
        if found != (expected := without_added_bos(trained, server, prompting)):
            problems.append(first_difference(expected, found))
    return from_problems("tools", problems, "a request with tools is answered, and rendered as in training")
