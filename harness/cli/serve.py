import os
from typing import Annotated

from typer import Argument, Option

from targets.settings import Launch, parse_setup


def serve(
    mode: Annotated[str, Argument(help="A mode, like dynamic:max_wait_ms=10, or a setup file.")] = "continuous",
    host: Annotated[str, Option(help="The address to listen on. The server has no authentication.")] = "127.0.0.1",
    port: Annotated[int, Option(help="0 picks a free one.", min=0, max=65_535)] = 8000,
    model: Annotated[str | None, Option(help="Default: tiny-decoder.")] = None,
    device: Annotated[str | None, Option(help="cpu (the default), auto, cuda, cuda:N or mps.")] = None,
) -> None:
    """Run the reference server. It prints its URL when it is ready."""
    command = Launch(parse_setup(mode, model, device), host, port).command()
    os.execv(command[0], command)
