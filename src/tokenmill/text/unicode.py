"""JSON and file names can both yield a Python string that is not text."""

from tokenmill.errors import InvalidRequestError


def require_unicode(text: str, param: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InvalidRequestError(
            f"The text in `{param}` holds the lone surrogate U+{ord(text[error.start]):04X} at character "
            f"{error.start}. Send valid Unicode; a string that was cut inside an emoji is the usual cause.",
            param=param,
        ) from None
