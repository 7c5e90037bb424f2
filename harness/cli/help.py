"""The two helps of a command that runs a study: `--help` with its main options, and `--help-all` with every one."""

from typing import Annotated, Any

from typer import Context, Exit, Option
from typer.core import TyperCommand

from harness.cli.commands import BY_NAME
from harness.settings import SETTINGS


class StudyCommand(TyperCommand):
    def format_help(self, ctx: Any, formatter: Any) -> None:
        """The short help is plain, since the frames of the full one would not leave it on one screen."""
        main = BY_NAME[str(self.name)].main
        settings = [each for each in self.params if each.name in main]
        arguments = [each for each in self.params if each.param_type_name == "argument"]
        own = [each for each in self.params if each.name not in SETTINGS and each not in arguments]
        self.format_usage(ctx, formatter)
        self.format_help_text(ctx, formatter)
        formatter.write_paragraph()
        rows = [(str(each.name).upper(), getattr(each, "help", "")) for each in arguments]
        rows += [(", ".join(each.opts), getattr(each, "help", "")) for each in settings + own]
        with formatter.indentation():
            formatter.write_dl(rows)


def _show_all(context: Context, is_wanted: bool) -> None:
    if is_wanted:
        TyperCommand.format_help(context.command, context, context.make_formatter())  # type: ignore[arg-type]
        raise Exit


HelpAllFlag = Annotated[bool, Option("--help-all", callback=_show_all, is_eager=True, help="Show every option.")]
