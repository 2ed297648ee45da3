"""Options, and the words of a magic's line."""

import shlex
from pathlib import Path
from types import SimpleNamespace

import pytest

from advisor_nb import UsageError
from advisor_nb.analyses.catalog import OFFLOAD, SURVEY
from advisor_nb.magics.words import split
from advisor_nb.options import AnalysisParser, Options, checked


def parse(line, analysis=OFFLOAD):
    parser = AnalysisParser("it", "", analysis.options, output="FILE", output_help="")
    return parser.request(shlex.split(line))


def test_defaults():
    assert parse("-- ./app").options == Options(accuracy="low", device=("h100",), counts=True)


@pytest.mark.parametrize(
    ("written", "flags"),
    [
        ("--cflags -O3", ("-O3",)),
        ("--cflags=-O3", ("-O3",)),
        ("--cflags '-O3 -march=native'", ("-O3", "-march=native")),
        ("--cflags --coverage", ("--coverage",)),
        ("""--cflags '-DNAME="a b"'""", ("-DNAME=a b",)),
    ],
)
def test_cflags_may_start_with_a_dash(written, flags):
    assert parse(f"{written} --lang c").options.cflags == flags


def test_words_after_the_separator_belong_to_the_program():
    request = parse("-o a -- ./app -o b --help --cflags -O3 -- x")
    assert request.output == "a"
    assert request.command == ("./app", "-o", "b", "--help", "--cflags", "-O3", "--", "x")


def test_keywords_and_flags_mean_the_same():
    keywords = {"device": ["h100", Path("x.toml")], "env": {"A": 1, "B": "c=d"}, "counts": False}
    flags = "--device h100,x.toml --env A=1 --env B=c=d --no-counts"
    assert checked(OFFLOAD.options, keywords) == parse(flags).options


def test_the_printed_command_parses_to_the_same_request():
    request = parse("--device a,b --lang c --cflags '-O3 -lz' --no-counts --env 'A=x y' -o r.nc -- a.c 'b c'")
    assert parse(OFFLOAD.command_line(request).removeprefix("advisor-nb offload")) == request


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--accuracy medium", "--accuracy: 'medium' is not available; use low"),
        ("--lang cuda", "use c or cpp or fortran"),
        ("--cflags -O3", "Add --lang"),
        ("--lang c --cflags", "expected one argument"),
        ("--env A", "NAME=VALUE"),
        ("--device h100,", "a name is empty"),
        ("--dev=h100", "use --dev=h100"),
        ("./app 100", "go after --"),
        ("run -- ./app", "use run here"),
    ],
)
def test_wrong_options_are_named(line, message):
    with pytest.raises(UsageError, match=message):
        parse(line)


def test_an_analysis_takes_only_its_own_options():
    with pytest.raises(UsageError, match="--device"):
        parse("--device h100 -- ./app", SURVEY)
    with pytest.raises(UsageError, match="no option 'device'"):
        checked(SURVEY.options, {"device": "h100"})


NAMES = {"n": 3, "path": Path("my files/it's"), "flags": ["-O3", "a b"], "args": SimpleNamespace(size=7)}


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("$n {n * 2} --size=$args.size {n}.dat", ["3", "6", "--size=7", "3.dat"]),
        ("$path/x", ["my files/it's/x"]),
        ('$flags "$flags -DN=$n"', ["-O3", "a b", "-O3 a b -DN=3"]),
        ("\"{chr(34) + chr(92)} '$n'\"", ["\"\\ '3'"]),
        ("$unknown $n {also unknown}", ["$unknown", "3", "{also", "unknown}"]),
        (r"'$n {n}' $$n {{n}} \$n", ["$n {n}", "$n", "{n}", "$n"]),
        ("a#b '>' # a comment's end", ["a#b", ">"]),
        ("~/app a~/b", [f"{Path.home()}/app", "a~/b"]),
    ],
)
def test_a_line_is_split_and_filled_in(line, words):
    assert split(line, NAMES) == words


@pytest.mark.parametrize(
    ("line", "message"), [("a 'b", "No closing quotation"), ("a > b", "No shell"), ("$n.dat", "{name}")]
)
def test_a_wrong_line_is_explained(line, message):
    with pytest.raises(UsageError, match=message):
        split(line, NAMES)
