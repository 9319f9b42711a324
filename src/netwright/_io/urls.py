"""Hide the credentials in URLs. Every `NetwrightError` and every record of our log passes here.

>>> redacted("sftp://ada:secret@host/run and https://host/model?sig=secret")
'sftp://ada:***@host/run and https://host/model?sig=***'
"""

import logging
import re
from urllib.parse import unquote

_CREDENTIALS = (
    re.compile(r"(\w:/{1,2}[^/\s:@]*:(?!\d+/))(\S+)(?=@)"),  # a password, and not a port
    re.compile(r"(https?://)([^/\s:@]+)(?=@)"),  # a token in place of a user
    re.compile(r"([?&][\w.%-]+=)([^&\s'\"]*[^&\s'\".,:;)])"),  # any value of a query
)
_SHORTEST_SECRET = 4  # that is looked for outside its URL


def redacted(text: str) -> str:
    """Return text without the passwords, tokens and queries of the URLs in it."""
    if ":/" in text:
        for pattern in _CREDENTIALS:
            text = pattern.sub(r"\1***", text)
    return text


def without_secrets_of(url: str, text: str) -> str:
    """Also hide a URL's credentials where they stand alone, as in the errors of its client."""
    for pattern in _CREDENTIALS:
        for _, secret in pattern.findall(url):
            if len(secret) >= _SHORTEST_SECRET:
                text = text.replace(secret, "***").replace(unquote(secret), "***")
    return text


def redact_record(record: logging.LogRecord) -> bool:
    record.msg = redacted(record.getMessage())
    record.args = ()
    return True


logging.getLogger("netwright").addFilter(redact_record)
