"""Patterns for the string formats that pydantic and zod write.

A pattern may allow less than its format does, but never more: every answer must pass the client's own validation.
"""

_HEX = "[0-9a-fA-F]"
_OCTET = "(25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
_IPV4 = rf"({_OCTET}\.){{3}}{_OCTET}"
_IPV6 = f"({_HEX}{{1,4}}:){{7}}{_HEX}{{1,4}}|(({_HEX}{{1,4}}:){{1,4}}|:):({_HEX}{{1,4}}(:{_HEX}{{1,4}}){{0,2}})?"
_LABEL = "[A-Za-z0-9]([A-Za-z0-9-]{0,30}[A-Za-z0-9])?"
_EMAIL = rf"[A-Za-z0-9_+-]+(\.[A-Za-z0-9_+-]+)*@({_LABEL}\.)+[A-Za-z]{{2,}}"
_CALENDAR = "([0-9]+Y([0-9]+M)?([0-9]+D)?|[0-9]+M([0-9]+D)?|[0-9]+D)"
_CLOCK = "T([0-9]+H([0-9]+M)?([0-9]+S)?|[0-9]+M([0-9]+S)?|[0-9]+S)"


def _base64(digit: str) -> str:
    return f"({digit}{{4}})*({digit}[AQgw]==|{digit}{{2}}[AEIMQUYcgkosw048]=)?"


_MONTH_AND_DAY = "(0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31"
_FOURS = "(0[48]|[2468][048]|[13579][26])"
_DATE = f"([1-9][0-9]{{3}}-({_MONTH_AND_DAY})|([0-9]{{2}}{_FOURS}|{_FOURS}00)-02-29)"
_HOURS_AND_MINUTES = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_HOURS_AND_MINUTES}:[0-5][0-9](\.[0-9]+)?(Z|[+-]{_HOURS_AND_MINUTES})"
# RFC 3339, unlike zod, lets a duration skip no unit between two others.
_FULL_CALENDAR = "([0-9]+Y([0-9]+M([0-9]+D)?)?|[0-9]+M([0-9]+D)?|[0-9]+D)"
_FULL_CLOCK = "T([0-9]+H([0-9]+M([0-9]+S)?)?|[0-9]+M([0-9]+S)?|[0-9]+S)"
_URI_CHARACTER = f"([A-Za-z0-9._~!$&'()*+,;=:@/?-]|%{_HEX}{{2}})"
_URI_REST = (
    f"(//[A-Za-z0-9.-]*(:[0-9]{{1,5}})?([/?]{_URI_CHARACTER}*)?|[A-Za-z0-9+]{_URI_CHARACTER}*)(#{_URI_CHARACTER}*)?"
)

# llguidance knows these formats in JSON. Their patterns are for tool calls that write a string in another way.
BUILT_IN = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": f"P({_FULL_CALENDAR}({_FULL_CLOCK})?|{_FULL_CLOCK}|[0-9]+W)",
    "email": _EMAIL,
    "hostname": rf"{_LABEL}(\.{_LABEL}){{0,6}}",
    "ipv4": _IPV4,
    "ipv6": _IPV6,
    "uuid": f"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
    "uri": f"[A-Za-z][A-Za-z0-9+.-]*:{_URI_REST}",
}
# llguidance lacks these.
PATTERNS = {
    **{
        f"uuid{version}": f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-[89abAB]{_HEX}{{3}}-{_HEX}{{12}}"
        for version in range(1, 9)
    },
    **dict.fromkeys(("base64", "byte"), _base64("[A-Za-z0-9+/]")),
    "base64url": _base64("[A-Za-z0-9_-]"),
    "ipvanyaddress": f"{_IPV4}|{_IPV6}",
    "ipvanyinterface": f"{_IPV4}(/(3[0-2]|[12]?[0-9]))?|({_IPV6})(/(12[0-8]|1[01][0-9]|[1-9]?[0-9]))?",
    "ipv4interface": f"{_IPV4}(/(3[0-2]|[12]?[0-9]))?",
    "ipv6interface": f"({_IPV6})(/(12[0-8]|1[01][0-9]|[1-9]?[0-9]))?",
    "fraction": "-?[0-9]+(/[1-9][0-9]*)?",
    "name-email": f"[A-Za-z]+( [A-Za-z]+)* <{_EMAIL}>|{_EMAIL}",
    "json-pointer": "(/([^~/]|~[01])*)*",
}

# zod defines these formats by patterns with look-ahead, which no grammar can follow. Each is known by its beginning.
_ZOD_PATTERNS = {
    ("email", r"^(?!\.)(?!.*\.\.)"): _EMAIL,
    ("hostname", "^(?=.{1,253}"): BUILT_IN["hostname"],
    ("duration", r"^P(?:(\d+W)|(?!"): f"P({_CALENDAR}({_CLOCK})?|{_CLOCK}|[0-9]+W)",
    ("emoji", "^(?="): r"\p{Extended_Pictographic}+",
}


def without_look_ahead(string_format: object, pattern: str) -> str:
    for (name, beginning), replacement in _ZOD_PATTERNS.items():
        if name == string_format and pattern.startswith(beginning):
            return f"^({replacement})$"
    return pattern
