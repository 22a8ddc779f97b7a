"""The kinds of option that the commands share."""

import argparse
from collections.abc import Collection


class Parser(argparse.ArgumentParser):
    def add_number(self, flag: str, default: int, text: str, least: int = 1) -> None:
        def number(given: str) -> int:
            if int(given) < least:
                raise argparse.ArgumentTypeError(f"{given} is not {least} or more")
            return int(given)

        text += " (default: %(default)s)"
        self.add_argument(flag, type=number, default=default, metavar="N", help=text)

    def add_selection(self, flag: str, choices: Collection[str]) -> None:
        """A comma-separated list of names, or all of them."""
        listed = ", ".join(choices)

        def selection(given: str) -> list[str]:
            names = [name.strip() for name in given.split(",")]
            for name in names:
                if name not in choices:
                    raise argparse.ArgumentTypeError(f"{name!r} is not one of {listed}")
            return list(dict.fromkeys(names))

        text = f"of {listed} (default: all)"
        self.add_argument(flag, type=selection, default=list(choices), metavar="A,B", help=text)
