"""A setting that is one of a few words, in any case."""

from collections.abc import Collection

from stoker._errors import SettingError

_SWITCHES = {
    **dict.fromkeys(("1", "true", "yes", "on"), True),
    **dict.fromkeys(("0", "false", "no", "off"), False),
}


def choice(name: str, value: object, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value.lower() not in choices:
        raise SettingError(f"{name} is {value!r}; the choices are {', '.join(choices)}")
    return value.lower()


def switch(name: str, value: object) -> bool:
    return _SWITCHES[choice(name, str(value), _SWITCHES)]
