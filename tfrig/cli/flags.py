"""The flags and arguments that several subcommands share, and turning the options of the Python API into flags."""

from collections.abc import Callable, Collection, Mapping
from typing import Annotated, Any

from typer import Argument, Option

from tfrig.cli import completion
from tfrig.options import Function, Section, declared, keyword_parameter, spell_out_keywords

ProjectName = Annotated[
    str | None,
    Option(
        "--project-name",
        "-p",
        metavar="NAME",
        help="The cluster's name. Each name is a separate cluster. [default: $TFRIG_PROJECT, or else tfrig]",
        rich_help_panel=Section.GENERAL,
    ),
]
File = Annotated[
    str | None,
    Option(
        "--file",
        "-f",
        metavar="PATH",
        help="The Compose file that defines the cluster. [default: compose/compose.yaml, or else tfrig's own]",
        rich_help_panel=Section.GENERAL,
    ),
]
ScriptFile = Annotated[str | None, Argument(metavar="[SCRIPT]", help="Your Python script. Omit it with -m.")]
ScriptArguments = Annotated[list[str] | None, Argument(metavar="[-- ARGS]", help="Arguments to pass to the script.")]
Workers = Annotated[
    int | None,
    Option(
        metavar="N",
        help="The number of workers. [default: unchanged, or the Compose file's scale for a new cluster]",
        rich_help_panel=Section.CLUSTER,
    ),
]
Ps = Annotated[
    int | None,
    Option(
        metavar="N",
        help="The number of parameter servers. With 0, the trainer container holds the weights.",
        rich_help_panel=Section.CLUSTER,
    ),
]
Cpus = Annotated[
    str | None,
    Option(
        "--cpuset-cpus",
        metavar="LIST",
        help="The CPUs to divide among the nodes, such as 0-7 or 0,2,4.",
        rich_help_panel=Section.CLUSTER,
    ),
]
Gpus = Annotated[
    str | None,
    Option(
        metavar="all|LIST",
        help="The NVIDIA GPUs for the workers, such as all or 2,3.",
        rich_help_panel=Section.CLUSTER,
        autocompletion=completion.choices_in("all|LIST"),
    ),
]
Json = Annotated[
    bool,
    Option(
        "--json",
        help="Print the result as JSON. All other output goes to standard error.",
        rich_help_panel=Section.OUTPUT,
    ),
]
FailOn = Annotated[
    list[str] | None,
    Option(
        metavar="CODE",
        help="Exit with status 1 if the run has this finding, such as input-bound, hang or any. Repeatable.",
        rich_help_panel=Section.OUTPUT,
        autocompletion=completion.finding_codes,
    ),
]

#: The completions of options whose choices are not spelled out in their metavar.
_COMPLETIONS = {"model": completion.model_names, "resume": completion.run_ids}


def takes_flags(options_type: type, hidden: Collection[str] = ()) -> Callable[[Function], Function]:
    """Give a subcommand a flag for each of these options. Their values arrive in its ``**flags``.

    The ``hidden`` ones are parsed, so that the API can say why it refuses them, but are left out of the help.
    """

    def decorate(command: Function) -> Function:
        parameters = []
        for keyword, flag in declared(options_type).items():
            if flag.parsed_as is None:
                continue
            if flag.parsed_as is bool:
                default = False
            elif flag.parsed_as == list[str]:
                default = None
            else:
                default = flag.default
            names = flag.names or [flag.spelling(keyword)]
            option = Option(
                default,
                *names,
                metavar=flag.metavar,
                help=flag.help,
                hidden=keyword in hidden,
                rich_help_panel=flag.section,
                autocompletion=_COMPLETIONS.get(keyword) or completion.choices_in(flag.metavar or ""),
            )
            parameters.append(keyword_parameter(keyword, flag.parsed_as, option))
        spell_out_keywords(command, parameters)  # Typer reads the flags from the signature
        return command

    return decorate


def as_keywords(options_type: type, flags: Mapping[str, Any]) -> dict[str, Any]:
    """Return the keywords of the Python API for the flags that have a value."""
    keywords = {}
    for keyword, flag in declared(options_type).items():
        value = flags.get(keyword)
        if value not in (None, []):
            keywords[keyword] = flag.convert(value) if flag.convert else value
    return keywords
