"""Keeping passwords and keys out of a page that gets shared."""

import re

HIDDEN = "(hidden)"
_SECRET_WORDS = (
    "key|apikey|accesskey|secret|password|passwd|passphrase|pwd|pass|credentials?|token|auth|authorization|"
    "signature|sig|cookies?|dsn|connection|webhook"
)
_SECRET_NAME = re.compile(f"(?<![a-z])({_SECRET_WORDS})(?![a-z])|apikey|secret|passw")
_WORD_START = re.compile("(?<=[a-z])(?=[A-Z])")
_USER_IN_URL = re.compile(r"(?<=://)([^\s/@]*@|[^\s/:@]*:(?!\d+/)\S*@)+")
_ASSIGNMENT = re.compile(r"(?<=[?&;])([\w.-]+)=[^\s&;\"']+")  # in a query, or in a connection string


def is_secret(name: str) -> bool:
    """Whether a setting of this name may hold one, as api_key and secretKey do and max_new_tokens does not."""
    return bool(_SECRET_NAME.search(_WORD_START.sub("_", name).lower()))


def without_secrets(text: str) -> str:
    """With the credentials in its URLs hidden."""
    text = _USER_IN_URL.sub(f"{HIDDEN}@", text)
    return _ASSIGNMENT.sub(lambda found: f"{found[1]}={HIDDEN}" if is_secret(found[1]) else found[0], text)
