"""The name of a replica, from the value of a reply's header."""

import re


def last_replica_in(value: bytes) -> str:
    """A router that tried several lists them all, and the last one answered.

    Of a URL only the host and port are kept, since the rest may hold a key.
    """
    text = value.decode(errors="replace")
    urls = re.findall(r"(?:^|[, ])\w{1,10}://(?:[^/?#\s]*@)?([^/?#,\s]*)", text)
    if urls:
        text = urls[-1]
    name = re.split(r",| : ", text)[-1].strip()
    return "".join(filter(str.isprintable, name))


def is_address(name: str) -> bool:
    return bool(re.fullmatch(r"([0-9.]+|\[[0-9a-fA-F:.]+\]):[0-9]+|unix:.+", name))
