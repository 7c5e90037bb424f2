"""The two helps of a command with many settings: `--help` with its main options, and `--help-all` with every one."""

from collections.abc import Sequence
from typing import Annotated, Any, ClassVar

from typer import Context, Exit, Option
from typer.core import TyperCommand

from harness.settings import SETTINGS


class _BriefHelp(TyperCommand):
    main_settings: ClassVar[Sequence[str]] = ()

    def format_help(self, ctx: Any, formatter: Any) -> None:
        """The short help is plain, since the frames of the full one would not leave it on one screen."""
        arguments = [each for each in self.params if each.param_type_name == "argument"]
        settings = [each for each in self.params if each.name in self.main_settings]
        own = [each for each in self.params if each.name not in SETTINGS and each not in arguments]
        rows = [(str(each.name).upper(), getattr(each, "help", "")) for each in arguments]
        rows += [(", ".join(each.opts), getattr(each, "help", "")) for each in settings + own]
        self.format_usage(ctx, formatter)
        self.format_help_text(ctx, formatter)
        formatter.write_paragraph()
        with formatter.indentation():
            formatter.write_dl(rows)


def with_brief_help(main: Sequence[str]) -> type[TyperCommand]:
    """A class of command whose `--help` has only these settings. Its function needs a `HelpAllFlag`."""

    class Brief(_BriefHelp):
        main_settings = main

    return Brief


def _show_all(context: Context, is_wanted: bool) -> None:
    if is_wanted:
        TyperCommand.format_help(context.command, context, context.make_formatter())  # type: ignore[arg-type]
        raise Exit


HelpAllFlag = Annotated[bool, Option("--help-all", callback=_show_all, is_eager=True, help="Show every option.")]
