"""A call or a command line that worked with a release still works, and means the same."""

import argparse

import pytest

from tests.released import signatures
from tests.released.samples import RELEASES, read

NEED_TRANSFORMERS = ("load_model", "restore", "swap", "report>")


def each(file):
    return pytest.mark.parametrize(
        ("name", "released"),
        [
            pytest.param(name, released, id=f"{release.name}-{name}")
            for release in RELEASES
            for name, released in read(release, file).items()
        ],
    )


@each("signatures.json")
def test_a_public_name(name, released):
    if any(word in name for word in NEED_TRANSFORMERS):
        pytest.importorskip("transformers")
    assert not signatures.breaks(released, signatures.describe(name))


@each("commands.json")
def test_a_subcommand(name, released):
    assert not list(signatures.argument_breaks(released, signatures.describe_commands()[name]))


@pytest.mark.parametrize(
    ("function", "compatible"),
    [
        (lambda a, b=1, *, c=2, d=3: 0, True),
        (lambda a, b=1, new=0, *, d=3, c=2, other=0: 0, True),
        (lambda a=0, b=1, c=2, *rest, d=3, **options: 0, True),
        (lambda renamed, b=1, *, c=2, d=3: 0, False),
        (lambda b=1, a=0, *, c=2, d=3: 0, False),
        (lambda a, new=0, b=1, *, c=2, d=3: 0, False),
        (lambda a, *, b=1, c=2, d=3: 0, False),
        (lambda a, /, b=1, *, c=2, d=3: 0, False),
        (lambda a, b=True, *, c=2, d=3: 0, False),
        (lambda a, b, *, c=2, d=3: 0, False),
        (lambda a, b=1, *, c=2: 0, False),
        (lambda a, b=1, *, c=2, d=3, new: 0, False),
    ],
)
def test_which_signatures_count_as_compatible(function, compatible):
    old, new = {"parameters": ["a", "b=1", "*", "c=2", "d=3"]}, {"parameters": signatures.parameters(function)}
    assert (not signatures.breaks(old, new)) == compatible


def test_which_classes_count_as_compatible():
    assert not signatures.breaks({"bases": ["ValueError"]}, {"bases": ["New", "ValueError"]})
    assert signatures.breaks({"bases": ["MoEError", "ValueError"]}, {"bases": ["MoEError"]})
    assert signatures.breaks({"fields": ["a", "b"]}, {"fields": ["a", "b", "c"]})
    assert signatures.breaks({}, {"parameters": []})


@pytest.mark.parametrize(
    ("changes", "compatible"),
    [
        ({"--new": {}, "extra": {"nargs": "?"}}, True),
        ({"model": {"nargs": "?", "default": "a"}}, True),
        ({"--kind": {"choices": "abc", "default": "a"}}, True),
        ({"--kind": {"choices": "ac", "default": "a"}}, False),
        ({"--kind": {"choices": "ab", "default": "b"}}, False),
        ({"--kind": None}, False),
        ({"--size": {"choices": "12"}}, False),
        ({"--size": {"action": "store_const", "const": 1}}, False),
        ({"--size": {"required": True}}, False),
        ({"--new": {"required": True}}, False),
        ({"extra": {}}, False),
    ],
)
def test_which_command_lines_count_as_compatible(changes, compatible):
    def described(arguments):
        parser = argparse.ArgumentParser()
        for name, options in arguments.items():
            if options is not None:
                parser.add_argument(name, **options)
        return signatures.arguments(parser)

    old = {"model": {}, "--kind": {"choices": "ab", "default": "a"}, "--size": {}}
    assert (not list(signatures.argument_breaks(described(old), described(old | changes)))) == compatible
