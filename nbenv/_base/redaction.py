"""Keeps tokens and passwords out of reports and records. The text may be a shell line, Python, JSON or a message.

Every repeat that can be tried at many places is bounded, since a config may be 1 MiB.
"""

import os
import re
from collections.abc import Iterator
from functools import lru_cache

MASK = "***"
# The names of the variables that `env.secret()` has exported. Children inherit it, and so mask the same values.
_EXPORTED = "_NBENV_SECRETS"
_SHORTEST_VALUE = 4  # masking every "1" would hide nothing and spoil everything

_SECRET_ENDINGS = (
    *("token", "secret", "secrets", "password", "passwords", "passwd", "passphrase", "credential", "credentials"),
    *("apikey", "accesskey", "secretkey", "authorization", "cookie", "webhook"),
)
_SECRET_WORDS = frozenset({"auth", "pass", "pwd", "key"})
_KINDS_OF_SECRET = frozenset({"api", "access", "private", "secret", "hub", "hf", "ssh"})
_SIGNATURES = ("sig", "signature")  # secret only in a URL

_TOKEN = (
    r"(?<![\w-])(hf_[A-Za-z0-9]{16,}|A[KS]IA[A-Z0-9]{16}"
    r"|(sk-|gh[pousr]_|github_pat_|glpat-|xox[abp]-|AIza|ya29\.|eyJ|gsk_|KGAT_|wandb_v1_)[\w.-]{16,})"
)
_HINT = r"token|secret|pass|pwd|key|auth|credential|cookie|webhook|sig|login|bearer|curl"
_QUOTED = r"""[rbf]?(?:"{3}[^"]{0,4096}"{3}|\\?"[^"]{0,4096}"|'[^']{0,4096}')"""
_BARE = r"""[^\s&;"']"""
_VALUE = rf"""(?P<quoted>{_QUOTED})|["']?{_BARE}{{1,128}}"""
_NAME = r"[\w-]{1,64}"
_IN_QUOTES = r"(?=[\"'])"
# What may come just before a secret, each with a piece of text without which it is not worth trying.
# One with a `name` leads to a secret only if the name says so.
_LEADS = (
    ("bearer", r"(?i)\bbearer +"),
    ("authorization", r"(?i)\bauthorization: \w{1,16} +"),
    (" login ", r"(?<!import)(?<!docker)(?<!,) login(?: +--(?:relogin|cloud|host[= ]\S{1,256})){0,3} +(?![-#=]|as )"),
    ("login(", rf"login\((?:{_QUOTED}, *(?=[\"'*])|(?:key *= *)?{_IN_QUOTES})"),
    (" -p", r"\b(?:login|sshpass)\b[^|;&\n]{0,256}? -p *"),
    ("curl", r"\bcurl\b[^|;&\n]{0,256}? (?:-u *|--user[ =])[\"']?[^\s:]{0,256}:"),
    (" -n key", r" -n key -v +"),
    ("auth", rf"add-authtoken +|set_auth_token\({_IN_QUOTES}|auth *= *\w{{0,32}}\([^,()]{{1,256}}, *{_IN_QUOTES}"),
    ("secret(", rf"secret\([^,()]{{1,256}}, *(?:default *= *)?{_IN_QUOTES}"),
    ("--", rf"(?<![\w-])(?P<name>--{_NAME}) +(?!-)"),
    ("set", rf"\bsetx? +(?:\w{{1,32}}\.)?(?P<name>{_NAME}) +(?![-=])"),
    ("%", rf"%(?:set_)?env +(?P<name>{_NAME}) +(?![-=])"),
    ("env", rf"(?:setdefault|putenv|getenv|environ\.get)\([\"'](?P<name>{_NAME})[\"'], *{_IN_QUOTES}"),
    ("", rf"(?<![\w-])(?P<name>{_NAME})(?P<sign>(?:\\?[\"']\]?)?(?:: str)? {{0,32}}(?:=(?!=)|:(?!//)) {{0,32}})"),
)
_PLACEHOLDER = r"\$\{?[A-Z_]+\}?|\{[A-Za-z_.]+\}|<.*>|\[[A-Z]+\]|\*\*\*.*|"  # also a tokenizer's `<pad>` and `[CLS]`
_EXPRESSION = r"[A-Za-z_][\w.]*[(\[]|[(\[{]|(None|True|False|lambda|await|str|int)\b"
_RANDOM = r"(?=[A-Za-z+/]{0,64}\d)[A-Za-z0-9+/]{16}|[0-9a-f]{8}-[0-9a-f]{4}-"


@lru_cache(maxsize=256)
def is_secret_name(name: str) -> bool:
    """Whether a name is that of a secret, as `hub_token` and `api_keys` are, but not `tokenizer` or `max_tokens`."""
    words = set(_words(name))
    is_plural = words & {"keys", "tokens"} and words & _KINDS_OF_SECRET
    return bool(is_plural or words & _SECRET_WORDS or any(word.endswith(_SECRET_ENDINGS) for word in words))


def export_secret(name: str, value: str) -> None:
    """Sets the variable, and has its value masked from now on."""
    os.environ[name] = value
    os.environ[_EXPORTED] = " ".join(sorted({*os.environ.get(_EXPORTED, "").split(), name}))


def _exported_values() -> list[str]:
    """The values, and the long lines of any that has several. The longest is first, since one may hold another."""
    values = exported_secrets().values()
    lines = [line.strip() for value in values for line in value.splitlines() if len(line) >= 16]
    return sorted({value for value in (*values, *lines) if len(value) >= _SHORTEST_VALUE}, key=len, reverse=True)


def exported_secrets() -> dict[str, str]:
    """Returns what `env.secret()` has fetched, by name. The longest is first, since one may hold another."""
    values = {name: os.environ.get(name, "").strip() for name in os.environ.get(_EXPORTED, "").split()}
    long_enough = [pair for pair in values.items() if len(pair[1]) >= _SHORTEST_VALUE]
    return dict(sorted(long_enough, key=lambda pair: len(pair[1]), reverse=True))


def without_exported_secrets(text: str) -> str:
    """Masks only what `env.secret()` has fetched."""
    for value in _exported_values():
        text = text.replace(value, MASK)
    return text


def mask_secrets(text: str) -> str:
    """Masks what `env.secret()` has fetched, well-known kinds of token, and what is named or placed like a secret."""
    text = re.sub(_TOKEN, MASK, without_exported_secrets(text))
    if "://" in text:
        text = re.sub(r"://[^/\s]{1,512}@", f"://{MASK}@", text)
    pieces, done = [], 0
    for lead in sorted(_leads(text), key=re.Match.end):
        found = re.compile(_VALUE).match(text, lead.end()) if lead.end() >= done else None
        if found and _is_secret(lead, found):
            pieces += [text[done : lead.end()], MASK]
            rest = None if found["quoted"] else re.compile(f"{_BARE}+").match(text, found.end())
            done = (rest or found).end()
    return "".join([*pieces, text[done:]])


def _leads(text: str) -> Iterator[re.Match[str]]:
    lowered = text.lower()
    if not re.search(_HINT, lowered):
        return
    for piece, pattern in _LEADS:
        if piece in lowered:
            for lead in re.finditer(pattern, text):
                name = lead.groupdict().get("name")
                is_in_url = text.endswith(("?", "&"), 0, lead.start())
                if name is None or is_secret_name(name) or (is_in_url and name.lower().endswith(_SIGNATURES)):
                    yield lead


def _is_secret(lead: re.Match[str], found: re.Match[str]) -> bool:
    """Tells a secret from code that only mentions one, such as `key=len` or `token = os.environ[...]`."""
    value = found[0][1:] if found["quoted"] and found[0][0].isalpha() else found[0]
    value = value.strip("\\\"'")
    if re.fullmatch(_PLACEHOLDER, value) or value.lower() in ("bearer", "basic"):
        return False
    if "sign" not in lead.re.groupindex:
        return True
    name, is_argument = lead["name"], lead.string.endswith(("(", ", "), 0, lead.start())
    is_shell = lead["sign"] == "=" and not is_argument
    if name.endswith(("Error", "Exception")):
        return False
    if not found["quoted"] and re.match(_EXPRESSION, value) and (name.islower() or not is_shell):
        return False
    if is_shell or re.search(_RANDOM, value):
        return True
    if _is_everyday_name(name):
        return False
    if found["quoted"]:
        return True
    is_variable = is_argument or name.lower().endswith("token") or "." in value or "_" in value
    return not (is_variable and re.fullmatch(r"([A-Za-z_.]+|\d{1,6})([,):].*)?", value))


def _is_everyday_name(name: str) -> bool:
    """Whether a name, such as `key`, `sort_key` or `token_type`, is secret only when its value looks it."""
    words = _words(name)
    if name.isupper() or _KINDS_OF_SECRET.intersection(words):
        return False
    return words[-1] == "key" or not is_secret_name(words[-1])


def _words(name: str) -> list[str]:
    return [word.lower() for word in re.findall(r"[A-Z]{1,64}(?![a-z])|[A-Z]?[a-z]+", name)]
