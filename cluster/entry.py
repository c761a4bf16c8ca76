"""Where the `baton` command starts."""

import sys

from cluster.output.release import print_release


def main() -> None:
    if sys.argv[1:] == ["--version"]:
        print_release()
        return
    from cluster import cli  # importing the commands takes a second

    cli.main()
