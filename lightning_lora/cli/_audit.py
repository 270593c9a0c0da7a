"""`lightning-lora audit`"""

import json

from lightning_lora import commands
from lightning_lora._display.audit_text import audit_text
from lightning_lora._display.console import answering_progress, say
from lightning_lora._system.quiet import quiet_libraries
from lightning_lora.cli._signatures import parser_for


def run_audit(args: list[str]) -> None:
    options, as_json = parser_for(commands.audit).parse_options(args)
    with quiet_libraries(), answering_progress() as on_progress:
        result = commands.audit(**options, on_progress=on_progress)
    if as_json:
        print(json.dumps(result))
    else:
        say(audit_text(result))
