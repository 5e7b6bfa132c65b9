"""The one error that means "your input is wrong" rather than "the program is wrong"."""

import re
from collections.abc import Mapping


def without_secrets(text: str) -> str:
    """`text` with its addresses cut short of user names, passwords and the settings in which cameras also take them."""

    def cut(address: re.Match[str]) -> str:
        scheme, login, rest = address.groups("")
        # With a login like this, there is no telling where the host begins.
        return scheme + ("..." if set(login) & set("/?#") else re.split(r"\?|/(?=[^/?]*[=&;])", rest)[0])

    text = re.sub(r"(\w\w:/+)(.*@)?(\S*)", cut, text)
    return re.sub(r"(?i)[^\s/=]+:\S*@|(?<=[?&_])(?:pass\w*|pwd|token)=\S*", "", text)  # an address that is mistyped


class InputError(Exception):
    """A file or setting cannot be used. The message names it and says why.

    Further arguments are further problems of the same file, which `drone-ood inspect` lists.
    """

    def __init__(self, *problems: object) -> None:
        super().__init__(*(without_secrets(str(problem)) for problem in problems))

    def __str__(self) -> str:
        return str(self.args[0])


def choose[T](options: Mapping[str, T], name: str, setting: str) -> T:
    """Look `name` up, or fail with the names that `setting` accepts."""
    if name not in options:
        raise InputError(f"{setting}={name} is not known. Choose from: {', '.join(options)}.")
    return options[name]


def explain(error: Exception) -> str:
    """An error's message. One from a loader's worker or another rank arrives behind that process's traceback."""
    return str(error).rpartition("InputError: ")[2].strip()
